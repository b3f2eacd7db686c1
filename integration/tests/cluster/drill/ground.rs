//! A namespace to drill in, and reading receipts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{fs, thread};

use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_integration::cluster::{App, Cluster, Namespace, Workload, patiently};
use sluice_integration::json::{field, items, text};
use sluice_integration::plan::TARGET_PORT;

use crate::plugin::{Plugin, Running};

pub struct Ground<'a> {
    cluster: &'a Cluster,
    pub space: Namespace<'a>,
    /// The prefix. The files stay, for a look after a failure.
    pub receipt: PathBuf,
}

/// Two pods of the drill's sample application. A new one is ready before an old one goes.
pub fn sample(name: &str, on_signal: &str) -> App {
    let args = format!("sample --port={TARGET_PORT} --on-signal={on_signal}");
    let args = Vec::from_iter(args.split(' '));
    let container = json!({"image": "localhost/sluice-drill:first", "args": args});
    App::new(name).replicas(2).container(container)
}

impl<'a> Ground<'a> {
    pub fn new(cluster: &'a Cluster, name: &str) -> Self {
        let receipt = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
        let _ = fs::remove_file(receipt.with_extension("json"));
        Self {
            cluster,
            space: cluster.namespace(name),
            receipt,
        }
    }

    pub fn plugin(&self) -> Plugin<'_> {
        Plugin::new(self.cluster, &self.space.name)
    }

    pub fn deploy(&self, app: &App) -> Workload<'_> {
        let workload = self.space.deploy(app);
        self.wait_for_rollout(&workload.name);
        workload
    }

    pub fn deployment(&self, name: &str) -> Value {
        self.cluster
            .api
            .get(&self.space.path(&format!("deployments/{name}")))
    }

    pub fn wait_for_rollout(&self, name: &str) {
        patiently(&format!("the rollout of {name}"), || {
            let now = self.deployment(name);
            let counts = ["replicas", "updatedReplicas", "availableReplicas"];
            let done = now["status"]["observedGeneration"] == now["metadata"]["generation"]
                && counts
                    .iter()
                    .all(|key| now["status"][key] == now["spec"]["replicas"]);
            done.then_some(()).ok_or(now["status"].clone())
        });
    }

    /// Later flags of a kind are refused, so `line` has none of these.
    fn line(&self, line: &str) -> String {
        let limit = if line.contains("--max-errors") {
            ""
        } else {
            "--max-errors=10000"
        };
        // A busy machine must not look like a pod that does not answer.
        let traffic = "--rate=20 --patience=10s";
        format!(
            "drill {line} {limit} {traffic} --receipt={}",
            self.receipt.display()
        )
    }

    pub fn start(&self, line: &str) -> Running {
        self.plugin().start(&self.line(&format!("{line} --yes")))
    }

    /// The receipt, which is printed as it is stored.
    #[track_caller]
    pub fn drill(&self, line: &str, code: i32) -> Value {
        let printed = self.start(line).finish(code);
        assert!(self.stored() == printed);
        printed
    }

    #[track_caller]
    pub fn drill_to_any_verdict(&self, line: &str) -> Value {
        let (code, text) = self.plugin().outcome(&self.line(&format!("{line} --yes")));
        assert!(matches!(code, Some(0 | 1)), "{code:?}: {text}");
        self.stored()
    }

    fn stored(&self) -> Value {
        let stored = fs::read(self.receipt.with_extension("json")).expect("a receipt");
        serde_json::from_slice(&stored).expect("JSON")
    }

    #[track_caller]
    pub fn says(&self, line: &str, code: i32, words: &str) {
        self.plugin().says(&self.line(line), code, words);
    }

    /// The names of what drills have made, and that is not being deleted.
    pub fn left_over(&self) -> Vec<String> {
        let kinds = ["pods", "services", "endpointslices", "configmaps"];
        let all = kinds
            .iter()
            .flat_map(|kind| self.cluster.api.list_at(&self.space.path(kind)));
        let staying = all.filter(|object| object["metadata"]["deletionTimestamp"].is_null());
        let names = staying.map(|object| object["metadata"]["name"].to_string());
        names.filter(|name| name.contains("sluice-drill")).collect()
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        assert_eq!(self.left_over(), [""; 0]);
    }
}

impl Drop for Ground<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let stored = self.receipt.with_extension("json");
            let (_, summary) = self
                .plugin()
                .outcome(&format!("drill --show {}", stored.display()));
            eprintln!("{summary}");
        }
    }
}

pub fn old_pods(receipt: &Value) -> impl Iterator<Item = &Value> {
    items(&receipt["pods"]).filter(|pod| pod["role"] == "old")
}

/// A failure to reconnect counts as what lay behind it.
pub fn causes(receipt: &Value) -> BTreeSet<&str> {
    items(&receipt["failures"])
        .map(|failure| match field(failure, "underlyingCause") {
            Value::Null => text(&failure["cause"]),
            underlying => text(underlying),
        })
        .collect()
}

#[track_caller]
pub fn time(value: &Value) -> Timestamp {
    value
        .as_str()
        .and_then(|text| text.parse().ok())
        .expect("a time")
}
