//! Says what a drill will do, and asks.

use std::io;

use serde::Serialize;
use sluice_proto::drill::{DIRECT_RATE, PERSISTENT_RATE};

use super::preflight::Setup;
use crate::context::Context;
use crate::drill::options::Options;
use crate::drill::receipt::file::Files;
use crate::drill::receipt::format::Subject;
use crate::drill::record;
use crate::drill::workload::{Workload, amount};
use crate::error::{Error, Result};
use crate::summary::{count, duration};
use crate::terminal::{self, Page, Report, Tone};

#[derive(Debug, Serialize)]
pub struct Prompt {
    steps: Vec<String>,
}

impl Prompt {
    pub fn new(setup: &Setup, subject: &Subject, workload: &Workload, files: &Files) -> Self {
        let (settings, image) = (setup.settings(), &setup.image);
        let Subject {
            namespace,
            deployment,
            service,
            port,
            ..
        } = subject;
        let sample = setup.options.sample.is_some();
        let through = match (&settings.url, settings.slow_routing_seconds) {
            (Some(url), _) => url.clone(),
            (None, Some(_)) => format!("{} of the twin, on port {port}", settings.path),
            (None, None) => format!("{} of the Service {service}, on port {port}", settings.path),
        };
        let persistent = count(
            settings.persistent_connections as usize,
            "persistent connection",
        );
        let replicas = count(usize::try_from(subject.replicas).unwrap_or(0), "pod");
        let limits = record::reduced(workload).filter(|_| settings.reduced_capacity);
        let usual = workload.surge_and_unavailable();
        let outage = workload.may_lose_every_pod(limits.as_ref().or(usual.as_ref()));
        let is_blind = settings.url.is_some() && setup.options.pod_header.is_none();
        let steps = [
            sample.then(|| format!("make the namespace {namespace}, with a sample application")),
            settings.slow_routing_seconds.map(|lag| {
                let lag = duration(lag);
                format!("make a twin of the Service {service}, whose slices follow {lag} later")
            }),
            Some(format!(
                "start a client pod in the namespace {namespace}, from {image}"
            )),
            Some(format!(
                "send GET requests to {through}: {} a second on new connections, and {} a second on {persistent}",
                settings.rate,
                PERSISTENT_RATE * settings.persistent_connections
            )),
            (settings.slow_path.as_ref())
                .map(|path| format!("keep a GET of {path} in each old pod's hands")),
            settings.direct.then(|| {
                format!("send {DIRECT_RATE} GET requests a second to the pods' own addresses")
            }),
            limits.map(|(_, unavailable)| {
                format!(
                    "set maxSurge to 0, and maxUnavailable to {}",
                    amount(&unavailable)
                )
            }),
            Some(format!(
                "REPLACE the {replicas} of the Deployment {deployment}, as `kubectl rollout restart` does"
            )),
            outage.then(|| {
                "LEAVE NO POD READY for a while, since this strategy allows that".to_owned()
            }),
            Some(format!(
                "pause the rollout, and leave it paused, if more than {} fail",
                count(settings.max_errors, "request")
            )),
            (!sample).then(|| {
                "roll back if it is cut short while at most half of the pods are new".to_owned()
            }),
            Some(match sample {
                true => "delete the namespace".to_owned(),
                false => {
                    "remove what it made, and put back the settings that it changed".to_owned()
                }
            }),
            is_blind.then(|| {
                "END INCONCLUSIVE at best: with --url, only --pod-header tells that a pod answered"
                    .to_owned()
            }),
            Some(format!("write the receipt to {files}")),
        ];
        let steps = steps.into_iter().flatten().collect();
        Self { steps }
    }

    /// False after a dry run. A refusal is an error, so that it passes no pipeline.
    pub async fn is_confirmed(&self, context: &Context, options: &Options) -> Result<bool> {
        if options.dry_run {
            return context.terminal.print(self).map(|()| false);
        }
        terminal::note(Tone::Strong.on("The drill will:"));
        for step in &self.steps {
            terminal::note(format!("  {step}"));
        }
        if options.yes {
            return Ok(true);
        }
        terminal::note(
            Tone::Warning.on(
                "A rollout that drops the drill's requests drops your users' too. Begin? [y/N]",
            ),
        );
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok());
        let answer = context
            .stop
            .or(async { Ok(answer.await.ok().flatten()) })
            .await?;
        let why = match answer.map(|line| line.trim().to_lowercase()).as_deref() {
            Some("y" | "yes") => return Ok(true),
            Some(_) => "the answer was not yes",
            None => "there was no answer; --yes begins without asking",
        };
        Err(Error::Unanswerable(format!("nothing was changed: {why}")))
    }
}

impl Report for Prompt {
    fn page(&self) -> Page {
        let mut page = Page::default();
        page.list(
            Tone::Strong.on("Without --dry-run, the drill would:"),
            &self.steps,
        );
        page
    }
}
