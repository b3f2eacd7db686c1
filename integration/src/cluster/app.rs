//! The test application, as a Deployment behind a Service.

use json_patch::merge;
use serde_json::{Value, json};

use super::settings::{IMAGE, resources};
use crate::network::plan::{SERVICE_PORT, TARGET_PORT};

/// What to deploy. A test may edit both objects.
pub struct App {
    pub deployment: Value,
    pub service: Value,
}

impl App {
    /// One pod that answers HTTP with its name, and exits at once on SIGTERM.
    pub fn new(name: &str) -> Self {
        let labels = json!({"app": name});
        let container = json!({
            "name": "app",
            "image": IMAGE,
            "args": ["serve"],
            "resources": resources(),
            "readinessProbe": {
                "httpGet": {"path": "/ready", "port": TARGET_PORT},
                "periodSeconds": 1,
                "failureThreshold": 1,
                // A busy machine must not look like a failing pod.
                "timeoutSeconds": 30,
            },
        });
        let spread = json!({
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        });
        let pod = json!({
            "containers": [container],
            "dnsPolicy": "Default",
            "topologySpreadConstraints": [spread],
        });
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let ports = json!([{"port": SERVICE_PORT, "targetPort": TARGET_PORT}]);
        Self {
            deployment: json!({
                "metadata": {"name": name},
                "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": template},
            }),
            service: json!({"metadata": {"name": name}, "spec": {"selector": labels, "ports": ports}}),
        }
    }

    pub fn replicas(mut self, count: usize) -> Self {
        self.deployment["spec"]["replicas"] = count.into();
        self
    }

    /// Pods fail their probe until [`super::Clients::set_ready`] says otherwise.
    pub fn unready(self) -> Self {
        self.container(json!({"args": ["serve", "--unready"]}))
    }

    pub fn pre_stop_sleep(mut self, seconds: u32) -> Self {
        let pod = &mut self.deployment["spec"]["template"]["spec"];
        pod["terminationGracePeriodSeconds"] = (seconds + 10).into();
        self.container(json!({"lifecycle": {"preStop": {"sleep": {"seconds": seconds}}}}))
    }

    pub fn service_type(mut self, kind: &str) -> Self {
        self.service["spec"]["type"] = kind.into();
        self
    }

    /// Merges a patch into the container.
    pub fn container(mut self, patch: Value) -> Self {
        let pod = &mut self.deployment["spec"]["template"]["spec"];
        merge(&mut pod["containers"][0], &patch);
        self
    }
}
