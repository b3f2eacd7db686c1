//! Says what a drill will do, and asks.

use serde::Serialize;
use sluice_proto::drill::{DIRECT_RATE, PERSISTENT_RATE};

use super::preflight::Setup;
use crate::context::Context;
use crate::drill::options::Options;
use crate::drill::receipt::file::Files;
use crate::drill::receipt::format::Subject;
use crate::drill::record;
use crate::drill::workload::{Workload, amount};
use crate::error::Result;
use crate::summary::{count, duration};
use crate::terminal::{self, Page, Report, Tone};

#[derive(Debug, Serialize)]
pub struct Prompt {
    steps: Vec<String>,
}

impl Prompt {
    pub fn new(setup: &Setup, subject: &Subject, workload: &Workload, files: &Files) -> Self {
        let settings = setup.settings();
        let namespace = &subject.namespace;
        let is_sample = setup.options.sample.is_some();
        let mut steps = Vec::new();
        if is_sample {
            steps.push(format!(
                "make the namespace {namespace}, with a sample application"
            ));
        }
        let mut service = format!("the Service {}", subject.service);
        if let Some(lag) = settings.slow_routing_seconds.map(duration) {
            steps.push(format!(
                "make a twin of {service}, whose slices follow {lag} later"
            ));
            service = "the twin".to_owned();
        }
        let image = &setup.image;
        steps.push(format!(
            "start a client pod in the namespace {namespace}, from {image}"
        ));
        let path = format!("{} of {service}, on port {}", settings.path, subject.port);
        let connections = settings.persistent_connections;
        steps.push(format!(
            "send GET requests to {}: {} a second on new connections, and {} a second on {}",
            settings.url.as_ref().unwrap_or(&path),
            settings.rate,
            PERSISTENT_RATE * connections,
            count(connections as usize, "persistent connection"),
        ));
        if let Some(path) = &settings.slow_path {
            steps.push(format!("keep a GET of {path} in each old pod's hands"));
        }
        if settings.direct {
            steps.push(format!(
                "send {DIRECT_RATE} GET requests a second to the pods' own addresses"
            ));
        }
        let limits = record::reduced(workload).filter(|_| settings.reduced_capacity);
        if let Some((_, unavailable)) = &limits {
            let pods = amount(unavailable);
            steps.push(format!("set maxSurge to 0, and maxUnavailable to {pods}"));
        }
        steps.push(format!(
            "REPLACE the {} of the Deployment {}, as `kubectl rollout restart` does",
            count(usize::try_from(subject.replicas).unwrap_or(0), "pod"),
            subject.deployment,
        ));
        if workload.may_lose_every_pod(limits.or(workload.surge_and_unavailable()).as_ref()) {
            steps.push("LEAVE NO POD READY for a while, since this strategy allows that".into());
        }
        let most = count(settings.max_errors, "request");
        steps.push(format!(
            "pause the rollout, and leave it paused, if more than {most} fail"
        ));
        if is_sample {
            steps.push("delete the namespace".into());
        } else {
            steps
                .push("roll back if it is cut short while at most half of the pods are new".into());
            steps.push("remove what it made, and put back the settings that it changed".into());
        }
        if settings.url.is_some() && setup.options.pod_header.is_none() {
            let step =
                "END INCONCLUSIVE at best: with --url, only --pod-header tells that a pod answered";
            steps.push(step.into());
        }
        steps.push(format!("write the receipt to {files}"));
        Self { steps }
    }

    /// False after a dry run.
    pub async fn is_confirmed(&self, context: &Context, options: &Options) -> Result<bool> {
        if options.dry_run {
            return context.terminal.print(self).map(|()| false);
        }
        terminal::note_steps("The drill will:", &self.steps);
        if !options.yes {
            let question =
                "A rollout that drops the drill's requests drops your users' too. Begin?";
            context.confirm(question).await?;
        }
        Ok(true)
    }
}

impl Report for Prompt {
    fn add_to(&self, page: &mut Page) {
        let heading = Tone::Strong.on("Without --dry-run, the drill would:");
        page.list(heading, &self.steps);
    }
}
