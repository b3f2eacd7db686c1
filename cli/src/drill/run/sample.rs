//! `--sample`: a small application in a namespace of its own.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, from_value, json};

use super::client::{self, confined};
use super::preflight::{Setup, target_port};
use crate::cluster::pod::Pod;
use crate::cluster::service::Service;
use crate::context::Context;
use crate::drill::options::Reaction;
use crate::drill::receipt::format::Subject;
use crate::drill::record;
use crate::drill::workload::Workload;
use crate::error::Result;
use crate::terminal::Progress;

pub const NAME: &str = "sample";
const PORT: u16 = 8080;

/// Enough for its slow request, and short enough to sit through when the signal is ignored.
const GRACE_SECONDS: u32 = 6;
const POLL: Duration = Duration::from_millis(500);

pub struct Sample {
    pub namespace: String,
    deployment: Value,
    service: Value,
}

impl Sample {
    pub fn new(setup: &Setup, reaction: Reaction) -> Self {
        let labels = json!({"app": NAME});
        let reaction = reaction.to_possible_value().expect("none is hidden");
        let delay = setup.options.sample_delay.filter(|&seconds| seconds > 0);
        let args = ["sample", "--on-signal", reaction.get_name()];
        let mut pod = confined(NAME, &setup.image, &args);
        pod["terminationGracePeriodSeconds"] = json!(GRACE_SECONDS + u32::from(delay.unwrap_or(0)));
        let container = &mut pod["containers"][0];
        container["ports"] = json!([{"containerPort": PORT}]);
        container["lifecycle"] =
            json!(delay.map(|s| json!({"preStop": {"sleep": {"seconds": s}}})));
        container["readinessProbe"] = json!({
            "httpGet": {"path": "/ready", "port": PORT},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
        });
        let spec = json!({
            "replicas": 3,
            "selector": {"matchLabels": labels},
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        });
        let metadata = json!({"name": NAME, "namespace": setup.drill});
        let ports = json!([{"port": 80, "targetPort": PORT}]);
        Self {
            namespace: setup.drill.clone(),
            deployment: json!({"metadata": metadata, "spec": spec}),
            service: json!({"metadata": metadata, "spec": {"selector": labels, "ports": ports}}),
        }
    }

    /// What the preflight will find.
    pub fn preview(&self) -> (Subject, Workload) {
        let deployment: Deployment = from_value(self.deployment.clone()).expect("a Deployment");
        let original: core::Service = from_value(self.service.clone()).expect("a Service");
        let workload = Workload::from(deployment);
        let service = Service::from(original.clone());
        let port = &service.ports[0];
        let subject = workload.subject(&service, port, &target_port(&original, port));
        (subject, workload)
    }

    /// Returns once it is rolled out. The context is in its namespace.
    pub async fn deploy(&self, context: &Context) -> Result<()> {
        let Context { cluster, stop, .. } = context;
        let metadata = json!({"name": self.namespace, "labels": record::labels(&self.namespace)});
        let object = json!({"metadata": metadata});
        cluster.create::<core::Namespace>(&object).await?;
        cluster.create::<core::Service>(&self.service).await?;
        cluster.create::<Deployment>(&self.deployment).await?;
        let progress = Progress::start();
        let since = Instant::now();
        while !Workload::from(cluster.get::<Deployment>(NAME).await?).is_rolled_out() {
            progress.show("waiting for the sample's pods");
            let pods: Vec<Pod> = cluster.read::<core::Pod, _>(&cluster.here()).await?;
            client::check_start("the sample", &pods, since.elapsed())?;
            stop.sleep(POLL).await?;
        }
        Ok(())
    }
}
