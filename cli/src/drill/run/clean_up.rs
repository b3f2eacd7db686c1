//! Puts back what a drill's record names. Each step is tried, whatever became of the others.

use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use serde::Serialize;

use crate::cluster::slice::SERVICE_LABEL;
use crate::cluster::{Cluster, Kind, Selection};
use crate::context::Context;
use crate::drill::options::Options;
use crate::drill::record::{self, Pause, Record};
use crate::drill::workload::Workload;
use crate::error::{Error, Result, Verdict};
use crate::terminal::{self, Page, Report, Tone};

/// During a rollout, the controller keeps writing the Deployment's status.
const ATTEMPTS: usize = 10;
const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Steps {
    dry_run: bool,
    #[serde(rename = "steps")]
    pub words: Vec<String>,
    errors: Vec<String>,
    /// The command that tries again.
    #[serde(skip)]
    remedy: String,
}

/// `--cleanup`
pub async fn run(context: &Context, options: &Options) -> Result<Verdict> {
    let cluster = &context.cluster;
    let mut steps = Steps::new("another try".to_owned());
    steps.dry_run = options.dry_run;
    let selection = cluster.here().labels(record::SELECTOR);
    for map in cluster.list::<core::ConfigMap>(&selection).await? {
        let is_wanted = |record: &Record| {
            let mut named = options.deployment.iter();
            named.all(|name| *name == record.deployment)
        };
        match Record::read(&map) {
            Ok(record) if is_wanted(&record) => steps.undo(cluster, &record, Pause::Lift).await,
            Ok(_) => {}
            Err(why) => steps.errors.push(why),
        }
    }
    if options.deployment.is_none() {
        let samples = Selection::default().labels(record::SELECTOR);
        let samples = match cluster.list::<core::Namespace>(&samples).await {
            // Who may not list namespaces has hardly made one.
            Err(Error::Forbidden { .. }) => Vec::new(),
            outcome => outcome?,
        };
        let is_wanted = |one: &&core::Namespace| {
            let name = one.name_any();
            let labels = record::labels(&name);
            let is_sample = labels.iter().all(|(k, v)| one.labels().get(k) == Some(v));
            let named = context.options.namespace.iter().all(|only| *only == name);
            is_sample && named && one.metadata.deletion_timestamp.is_none()
        };
        for sample in samples.iter().filter(is_wanted) {
            let name = sample.name_any();
            steps.delete::<core::Namespace>(cluster, &name).await;
        }
    }
    context.terminal.print(&steps)?;
    steps.outcome().map(|()| Verdict::Pass)
}

/// At a drill's end.
pub async fn after(cluster: &Cluster, record: &Record, pause: Pause) -> Steps {
    let mut steps = Steps::new(command(cluster, record));
    steps.undo(cluster, record, pause).await;
    steps
}

pub async fn namespace(cluster: &Cluster, name: &str) -> Steps {
    let mut steps = Steps::new(format!("`kubectl delete namespace {name}`"));
    steps.delete::<core::Namespace>(cluster, name).await;
    steps
}

fn command(cluster: &Cluster, record: &Record) -> String {
    let name = &record.deployment;
    let namespace = &cluster.namespace;
    format!("`kubectl sluice drill deploy/{name} -n {namespace} --cleanup`")
}

/// For a write that names the version which it has read.
pub async fn despite_conflicts<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt().await {
            Err(error) if error.is_status(409) => tokio::time::sleep(RETRY).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

async fn disown(cluster: &Cluster, name: &str) -> Result<()> {
    let now = cluster.find::<Deployment>(name).await?;
    match now.and_then(|now| record::disown(&now.into())) {
        Some(patch) => cluster.patch::<Deployment>(name, &patch).await.map(drop),
        None => Ok(()),
    }
}

impl Steps {
    fn new(remedy: String) -> Self {
        Self {
            remedy,
            ..Self::default()
        }
    }

    async fn undo(&mut self, cluster: &Cluster, record: &Record, pause: Pause) {
        let errors = self.errors.len();
        let drill = &record.drill;
        let name = &record.deployment;
        match despite_conflicts(async || self.amend(cluster, record, pause).await).await {
            Ok(words) => {
                let words = words.iter().map(|words| format!("deploy/{name}: {words}"));
                self.words.extend(words);
            }
            Err(error) => self.fail(&error),
        }
        // Who paused it is still needed for as long as anything is left to do.
        if pause == Pause::Lift && !self.dry_run && self.errors.len() == errors {
            let outcome = despite_conflicts(async || disown(cluster, name).await).await;
            outcome.unwrap_or_else(|error| self.fail(&error));
        }
        self.delete::<core::Pod>(cluster, drill).await;
        if record.twin {
            let slices = cluster.here().labels(format!("{SERVICE_LABEL}={drill}"));
            let slices = cluster.list::<EndpointSlice>(&slices).await;
            let slices = slices.inspect_err(|error| self.fail(error));
            for slice in slices.iter().flatten().map(ResourceExt::name_any) {
                self.delete::<EndpointSlice>(cluster, &slice).await;
            }
            self.delete::<core::Service>(cluster, drill).await;
        }
        // The record stays for as long as anything that it names does.
        if pause == Pause::Keep {
            let command = command(cluster, record);
            let step = format!("deploy/{name}: leave it PAUSED, until {command}");
            self.words.push(step);
        } else if self.errors.len() == errors {
            let map = record::name_for(&record.uid);
            self.delete::<core::ConfigMap>(cluster, &map).await;
        }
    }

    async fn amend(&self, cluster: &Cluster, record: &Record, pause: Pause) -> Result<Vec<String>> {
        let name = &record.deployment;
        let Some(now) = cluster.find::<Deployment>(name).await? else {
            return Ok(Vec::new());
        };
        let amendment = record.put_back(&Workload::from(now), pause);
        if let Some(patch) = amendment.patch.filter(|_| !self.dry_run) {
            cluster.patch::<Deployment>(name, &patch).await?;
        }
        Ok(amendment.words)
    }

    async fn delete<K: Kind>(&mut self, cluster: &Cluster, name: &str) {
        let outcome = match self.dry_run {
            true => Ok(()),
            false => cluster.delete::<K>(name).await,
        };
        let kind = K::kind(&());
        match outcome {
            Ok(()) => self.words.push(format!("delete the {kind} {name}")),
            Err(error) => self.fail(&error),
        }
    }

    fn fail(&mut self, error: &Error) {
        self.words.push(format!("FAILED: {error}"));
        self.errors.push(error.to_string());
    }

    pub fn outcome(&self) -> Result<()> {
        match &self.errors[..] {
            [] => Ok(()),
            errors => Err(Error::Unanswerable(format!(
                "something is left over, for {}: {}",
                self.remedy,
                errors.join("; ")
            ))),
        }
    }

    /// For when another error ends the command.
    pub fn complain(&self) {
        if let Err(error) = self.outcome() {
            terminal::complain(&error);
        }
    }
}

impl Report for Steps {
    fn add_to(&self, page: &mut Page) {
        let heading = match self.dry_run {
            true => "Without --dry-run, the clean-up would:",
            false => "The clean-up's steps:",
        };
        page.list(Tone::Strong.on(heading), &self.words);
        if self.words.is_empty() && self.errors.is_empty() {
            page.line("No drill has left anything.");
        }
    }
}
