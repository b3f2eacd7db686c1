//! The real EndpointSlice controller, and the Pods that a kubelet would report to it.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_integration::api::NAMESPACE;
use sluice_integration::bed::{ControlPlane, Lease, User};
use sluice_integration::{Bed, Pod, Process, Service, plan, sandbox};

const PORT: u16 = 10257;

/// Pods are no kind that a pooled control plane is emptied of.
pub fn bed() -> Bed {
    let flags = ["--disable-admission-plugins=ServiceAccount"];
    Bed::around(Lease::private(&flags))
}

/// Serves its metrics to anyone, with the API server's certificate.
pub fn start(bed: &Bed) -> Process {
    let certificate = bed.control.certificate();
    let kubeconfig = bed.control.kubeconfig(User::Admin, ControlPlane::address());
    let mut command = sandbox::command(&sandbox::program("kube-controller-manager"));
    command
        .arg("--controllers=endpointslice-controller")
        .arg("--leader-elect=false")
        .arg("--authorization-always-allow-paths=/metrics")
        .arg(format!("--secure-port={PORT}"))
        .arg("--kubeconfig")
        .arg(kubeconfig)
        .arg("--tls-private-key-file")
        .arg(certificate.with_extension("key"))
        .arg("--tls-cert-file")
        .arg(certificate);
    Process::spawn("kube-controller-manager", &bed.control.netns, &mut command)
}

pub fn scrape_job(bed: &Bed) -> Value {
    json!({
        "job_name": "kube-controller-manager",
        "scheme": "https",
        "tls_config": {"ca_file": bed.control.certificate()},
        "static_configs": [{"targets": [SocketAddr::from((plan::API_SERVER.v4, PORT))]}],
    })
}

/// A Service for the pods that have the label `app` with this value.
pub fn service(name: &str, app: &str) -> Service {
    let ports = [json!({"port": plan::SERVICE_PORT, "targetPort": plan::TARGET_PORT})];
    Service::new(name).spec(json!({"selector": {"app": app}, "ports": ports}))
}

/// Registers a running pod of node `a` that is not ready yet.
pub fn put_pod(bed: &Bed, pod: &Pod, app: &str) {
    let object = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": pod.name, "labels": {"app": app}},
        "spec": {"nodeName": bed.a.name, "containers": [{"name": "main", "image": "none"}]},
    });
    bed.api.apply(&pod_path(&pod.name), &object);
    let ips = pod.ips.both().map(|ip| json!({"ip": ip}));
    let status = json!({"phase": "Running", "podIP": pod.ips.v4, "podIPs": ips});
    set_status(bed, &pod.name, &status);
}

pub fn set_ready(bed: &Bed, pod: &Pod, ready: bool) {
    let condition = json!({
        "type": "Ready",
        "status": if ready { "True" } else { "False" },
        "lastTransitionTime": Timestamp::now().to_string(),
    });
    set_status(bed, &pod.name, &json!({"conditions": [condition]}));
}

fn set_status(bed: &Bed, name: &str, status: &Value) {
    let path = format!("{}/status", pod_path(name));
    bed.api.patch(&path, &json!({"status": status}));
}

fn pod_path(name: &str) -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/pods/{name}")
}
