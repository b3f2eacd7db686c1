//! A Kubernetes namespace for one test.

use std::thread;

use serde_json::{Value, json};

use super::{Api, App, Pod, Workload, patiently, text};

pub struct Space<'a> {
    pub api: &'a Api,
    pub name: String,
}

impl<'a> Space<'a> {
    pub(super) fn create(api: &'a Api, name: &str) -> Self {
        create_namespace(api, name);
        let name = name.to_owned();
        Self { api, name }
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
        self.api.create(&self.path("deployments"), &app.deployment);
        let service = self.api.create(&self.path("services"), &app.service);
        Workload::new(self, &service)
    }

    /// Creates one more pod like the Deployment's, for which no controller is needed.
    pub fn add_pod(&self, name: &str, app: &App) {
        let mut pod = app.deployment["spec"]["template"].clone();
        pod["metadata"]["name"] = Value::from(name);
        self.api.create(&self.path("pods"), &pod);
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
    api.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    // Pods are refused until a controller has made it.
    patiently("the namespace's service account", || {
        let accounts = api.list(&format!("/api/v1/namespaces/{name}/serviceaccounts"));
        let is_default = |account: &Value| text(&account["metadata"]["name"]) == "default";
        accounts.iter().any(is_default).then_some(()).ok_or("none")
    });
}

impl Drop for Space<'_> {
    fn drop(&mut self) {
        let mut kubectl = self.api.command("kubectl");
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
