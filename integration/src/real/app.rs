//! The test application, as a Deployment behind a Service.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::{Api, Space, is_ready, items, patiently, text};
use crate::cluster::merge;
use crate::plan::{SERVICE_PORT, TARGET_PORT};

pub const IMAGE: &str = "localhost/test-app:suite";

/// A busy machine leaves a pod without a request no processor time for seconds.
pub(super) fn resources() -> Value {
    json!({"requests": {"cpu": "30m"}})
}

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
        merge(&mut pod["containers"][0], patch);
        self
    }
}

/// A pod as it was when it was listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    pub node: String,
    pub ip: Option<IpAddr>,
    pub running: bool,
    pub ready: bool,
    pub terminating: bool,
    pub restarts: u64,
    pub image: String,
}

impl Pod {
    pub fn list(api: &Api, namespace: &str, selector: &str) -> Vec<Self> {
        let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}");
        let parse = |pod: &Value| Self {
            name: text(&pod["metadata"]["name"]).to_owned(),
            node: text(&pod["spec"]["nodeName"]).to_owned(),
            ip: text(&pod["status"]["podIP"]).parse().ok(),
            running: pod["status"]["phase"] == "Running",
            ready: is_ready(pod),
            terminating: !pod["metadata"]["deletionTimestamp"].is_null(),
            restarts: items(&pod["status"]["containerStatuses"])
                .filter_map(|container| container["restartCount"].as_u64())
                .sum(),
            image: text(&pod["spec"]["containers"][0]["image"]).to_owned(),
        };
        api.list(&path).iter().map(parse).collect()
    }

    /// Where the test application listens.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip.expect("a pod with an address"), TARGET_PORT)
    }
}

/// A deployed [`App`].
pub struct Workload<'a> {
    space: &'a Space<'a>,
    pub name: String,
    /// The cluster IP and port.
    pub address: SocketAddr,
    pub node_port: Option<u16>,
}

impl<'a> Workload<'a> {
    pub(super) fn new(space: &'a Space<'a>, service: &Value) -> Self {
        let spec = &service["spec"];
        let ip = text(&spec["clusterIP"]).parse().expect("a cluster IP");
        let node_port = spec["ports"][0]["nodePort"].as_u64();
        Self {
            space,
            name: text(&service["metadata"]["name"]).to_owned(),
            address: SocketAddr::new(ip, SERVICE_PORT),
            node_port: node_port.and_then(|port| port.try_into().ok()),
        }
    }

    pub fn pods(&self) -> Vec<Pod> {
        let selector = format!("app={}", self.name);
        Pod::list(self.space.api, &self.space.name, &selector)
    }

    /// Waits until there are exactly `count` pods, and all meet a condition.
    #[track_caller]
    pub fn wait_for_pods(&self, count: usize, condition: impl Fn(&Pod) -> bool) -> Vec<Pod> {
        patiently(&format!("{count} pods of {}", self.name), || {
            let pods = self.pods();
            match pods.len() == count && pods.iter().all(&condition) {
                true => Ok(pods),
                false => Err(pods),
            }
        })
    }

    #[track_caller]
    pub fn wait_for_ready(&self, count: usize) -> Vec<Pod> {
        self.wait_for_pods(count, |pod| pod.ready && !pod.terminating)
    }

    pub fn scale(&self, replicas: usize) {
        self.patch("deployments", &json!({"spec": {"replicas": replicas}}));
    }

    /// Merges a patch into this workload's object among `deployments` or `services`.
    pub fn patch(&self, collection: &str, patch: &Value) {
        let path = self.space.path(&format!("{collection}/{}", self.name));
        self.space.api.patch(&path, patch);
    }

    pub fn slices(&self) -> Vec<Value> {
        let selector = format!("labelSelector=kubernetes.io/service-name={}", self.name);
        let path = self.space.path(&format!("endpointslices?{selector}"));
        self.space.api.list(&path)
    }

    /// The pod's `conditions` in the slices, if it is listed.
    pub fn conditions(&self, pod: &Pod) -> Option<Value> {
        let slices = self.slices();
        let mut endpoints = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
        let endpoint = endpoints.find(|endpoint| endpoint["targetRef"]["name"] == pod.name);
        endpoint.map(|endpoint| endpoint["conditions"].clone())
    }

    #[track_caller]
    pub fn wait_for_conditions(&self, pod: &Pod, expected: &Value) {
        patiently(&format!("{} to be {expected}", pod.name), || {
            match self.conditions(pod) {
                Some(seen) if seen == *expected => Ok(()),
                seen => Err(seen),
            }
        });
    }
}
