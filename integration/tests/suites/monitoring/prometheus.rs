//! A real Prometheus, with the rules and the scrape job that users get.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;
use serde_json::{Value, json};
use sluice_integration::{Bed, Host, Ips, Process, sandbox, wait_for};
use tempfile::TempDir;

use super::{controller, sources};

pub struct Prometheus {
    _process: Process,
    _directory: TempDir,
    host: Host,
}

#[derive(Debug, Deserialize)]
pub struct Series {
    #[serde(rename = "metric")]
    pub labels: BTreeMap<String, String>,
    /// The time, and the number as text.
    value: (f64, String),
}

impl Series {
    pub fn value(&self) -> f64 {
        self.value.1.parse().expect("a number")
    }
}

/// A pod without ports as Kubernetes discovery gives it, which Debian's Prometheus is built without.
pub fn discovered(name: &str, node: &Host, ip: IpAddr, phase: &str) -> Value {
    let labels = json!({
        "__meta_kubernetes_pod_name": name,
        "__meta_kubernetes_pod_node_name": node.name,
        "__meta_kubernetes_pod_ip": ip,
        "__meta_kubernetes_pod_phase": phase,
    });
    json!({"targets": [ip], "labels": labels})
}

impl Prometheus {
    pub fn start(bed: &Bed, pods: &[Value]) -> Self {
        let (host, directory) = (bed.outside.clone(), sandbox::directory());
        let mut agents = sources::scrape_job();
        let fields = agents.as_object_mut().expect("a job");
        fields.remove("kubernetes_sd_configs");
        fields.insert("static_configs".to_owned(), json!(pods));
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [sources::path(sources::RULES)],
            "scrape_configs": [agents, controller::scrape_job(bed)],
        });
        fs::write(directory.path().join("config.json"), config.to_string()).expect("write a file");
        let mut command = sandbox::command(&sandbox::program("prometheus"));
        command.current_dir(&directory).args([
            "--config.file=config.json",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={}", Self::address()),
        ]);
        let process = Process::spawn("prometheus", &host.netns, &mut command);
        wait_for("Prometheus", || {
            process.assert_running();
            match host.get(Self::address(), "/-/ready") {
                Ok(response) if response.status == 200 => Ok(()),
                other => Err(other),
            }
        });
        Self {
            _process: process,
            _directory: directory,
            host,
        }
    }

    fn address() -> SocketAddr {
        (Ips::LOOPBACK.v4, 9090).into()
    }

    /// The `data` of an answer of the HTTP API.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let response = self.host.get(Self::address(), &format!("/api/v1/{path}"));
        let response = response.expect("an answer from Prometheus");
        assert_eq!(response.status, 200, "{}", response.body);
        response.json()["data"].take()
    }

    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<Series> {
        let query: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let result = self.get(&format!("query?query={query}"))["result"].take();
        serde_json::from_value(result).expect("an instant vector")
    }

    /// A quantile or a mean of no samples is NaN, which a panel shows as nothing.
    #[track_caller]
    pub fn has_data(&self, query: &str) -> bool {
        self.query(query).iter().any(|one| one.value().is_finite())
    }
}
