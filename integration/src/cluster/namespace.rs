//! A Kubernetes namespace for one test, and what is deployed in it.

use std::net::SocketAddr;
use std::thread;

use serde_json::{Value, json};

use super::app::App;
use super::kubectl::Kubectl;
use super::objects::{Node, Pod};
use crate::api::Api;
use crate::json::{field, items, text};
use crate::network::plan::SERVICE_PORT;
use crate::wait::patiently;

pub struct Namespace<'a> {
    pub api: &'a Api,
    kubectl: &'a Kubectl,
    pub name: String,
}

impl<'a> Namespace<'a> {
    pub(super) fn create(api: &'a Api, kubectl: &'a Kubectl, name: &str) -> Self {
        create_namespace(api, name);
        let name = name.to_owned();
        Self { api, kubectl, name }
    }

    /// The path of a collection or an object in this namespace, such as `pods/web-1`.
    pub fn path(&self, rest: &str) -> String {
        let group = match rest.split(['/', '?']).next() {
            Some("deployments") => "apis/apps/v1",
            Some("endpointslices") => "apis/discovery.k8s.io/v1",
            _ => "api/v1",
        };
        format!("/{group}/namespaces/{}/{rest}", self.name)
    }

    /// Creates a Deployment and its Service, and waits for nothing.
    pub fn deploy(&self, app: &App) -> Workload<'_> {
        self.api
            .create_at(&self.path("deployments"), &app.deployment);
        let service = self.api.create_at(&self.path("services"), &app.service);
        Workload::new(self, &service)
    }

    /// Creates one more pod like the Deployment's, for which no controller is needed.
    pub fn add_pod(&self, name: &str, app: &App) {
        let mut pod = app.deployment["spec"]["template"].clone();
        pod["metadata"]["name"] = Value::from(name);
        self.api.create_at(&self.path("pods"), &pod);
    }

    /// Starts the pod's termination.
    pub fn delete_pod(&self, pod: &Pod) {
        self.api.delete(&self.path(&format!("pods/{}", pod.name)));
    }

    /// Removes the pod from the API at once, whatever its containers are doing.
    pub fn force_out(&self, pod: &Pod) {
        let path = format!("pods/{}?gracePeriodSeconds=0", pod.name);
        self.api.delete(&self.path(&path));
    }
}

pub(super) fn create_namespace(api: &Api, name: &str) {
    api.create_at("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    // Pods are refused until a controller has made it.
    patiently("the namespace's service account", || {
        let accounts = api.list_at(&format!("/api/v1/namespaces/{name}/serviceaccounts"));
        let is_default = |account: &Value| text(&account["metadata"]["name"]) == "default";
        accounts.iter().any(is_default).then_some(()).ok_or("none")
    });
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        let mut kubectl = self.kubectl.command("kubectl");
        if thread::panicking() {
            let kinds = "pods,services,endpointslices,events";
            let _ = kubectl
                .args(["get", kinds, "-owide", "-n", &self.name])
                .status();
        } else {
            self.api
                .delete(&format!("/api/v1/namespaces/{}", self.name));
        }
    }
}

/// A deployed [`App`].
pub struct Workload<'a> {
    namespace: &'a Namespace<'a>,
    pub name: String,
    /// The cluster IP and port.
    pub address: SocketAddr,
    pub node_port: Option<u16>,
}

impl<'a> Workload<'a> {
    pub(super) fn new(namespace: &'a Namespace<'a>, service: &Value) -> Self {
        let spec = &service["spec"];
        let ip = text(&spec["clusterIP"]).parse().expect("a cluster IP");
        let node_port = spec["ports"][0]["nodePort"].as_u64();
        Self {
            namespace,
            name: text(&service["metadata"]["name"]).to_owned(),
            address: SocketAddr::new(ip, SERVICE_PORT),
            node_port: node_port.and_then(|port| port.try_into().ok()),
        }
    }

    pub fn at_node_port(&self, node: &Node) -> SocketAddr {
        SocketAddr::new(node.ip, self.node_port.expect("a Service with a NodePort"))
    }

    pub fn pods(&self) -> Vec<Pod> {
        let selector = format!("app={}", self.name);
        Pod::list(self.namespace.api, &self.namespace.name, &selector)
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
        let path = self.namespace.path(&format!("{collection}/{}", self.name));
        self.namespace.api.patch(&path, patch);
    }

    pub fn slices(&self) -> Vec<Value> {
        let selector = format!("labelSelector=kubernetes.io/service-name={}", self.name);
        let path = self.namespace.path(&format!("endpointslices?{selector}"));
        self.namespace.api.list_at(&path)
    }

    /// The pod's `conditions` in the slices, if it is listed.
    pub fn conditions(&self, pod: &Pod) -> Option<Value> {
        let slices = self.slices();
        let lists = slices.iter().map(|slice| field(slice, "endpoints"));
        // An empty slice has null there.
        let mut endpoints = lists.filter(|list| !list.is_null()).flat_map(items);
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
