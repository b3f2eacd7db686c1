//! An application under traffic, and what must hold while nodes move.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use sluice_integration::cluster::{Cluster, Node, Release, Traffic, Workload};

use crate::operations::under_traffic;
use crate::plugin::Plugin;

pub struct Scene<'a> {
    cluster: &'a Cluster,
    pub plugin: Plugin<'a>,
    web: &'a Workload<'a>,
    to_node_port: RefCell<Option<Traffic>>,
}

impl Scene<'_> {
    /// No connection may fail during `work`, and each node must run a proxy throughout.
    pub fn under_traffic(cluster: &Cluster, name: &str, work: impl FnOnce(&Scene<'_>)) {
        Self::with_frozen_rules(cluster, name, |scene| {
            thread::scope(|scope| {
                let (_running, ended) = mpsc::channel::<()>();
                scope.spawn(move || assert_proxies_run(cluster, &ended));
                work(scene);
            });
        });
    }

    /// The same for `work` that stops the proxies itself.
    pub fn with_frozen_rules(cluster: &Cluster, name: &str, work: impl FnOnce(&Scene<'_>)) {
        under_traffic(cluster, name, |web| {
            let address = web.at_node_port(&cluster.nodes[0]);
            cluster
                .clients
                .wait_to_reach(address, &web.wait_for_ready(2));
            let scene = Scene {
                cluster,
                plugin: Plugin::new(cluster, name),
                web,
                to_node_port: Some(cluster.clients.traffic(address)).into(),
            };
            work(&scene);
            scene.stop_traffic_to_node_port();
            cluster.sluice().undo_migration();
        });
    }

    pub fn node_port(&self, node: &Node) -> SocketAddr {
        self.web.at_node_port(node)
    }

    pub fn stop_traffic_to_node_port(&self) {
        if let Some(mut traffic) = self.to_node_port.take() {
            traffic.assert_no_failures();
        }
    }

    /// Runs it to its end, and returns the summary.
    #[track_caller]
    pub fn migrate(&self, flags: &str, code: i32) -> Value {
        let summary = self
            .plugin
            .start(&format!("migrate --yes {flags}"))
            .finish(code);
        assert_eq!(summary["type"], "summary", "{summary}");
        self.assert_nothing_is_left();
        summary
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        let list = [
            "get",
            "pods,services",
            "-A",
            "-l",
            "sluice/migration-run",
            "-o",
            "name",
        ];
        assert_eq!(self.cluster.kubectl.run(&list), "");
    }

    /// Only `sluice` or only `kube-proxy` has a pod and rules on these nodes, and no move is under way.
    #[track_caller]
    pub fn assert_served_by(&self, nodes: &[Node], proxy: &str) {
        let sluice = self.cluster.sluice();
        for node in nodes {
            for (name, pods) in [
                ("sluice", sluice.agents()),
                ("kube-proxy", sluice.kube_proxies()),
            ] {
                let has_pod = pods.iter().any(|pod| pod.node == node.name);
                let has = [has_pod, sluice.has_rules(node, name)];
                assert_eq!(
                    has,
                    [name == proxy; 2],
                    "the pod and the rules of {name} on {}",
                    node.name
                );
            }
            let metadata = self
                .cluster
                .api
                .get(&format!("/api/v1/nodes/{}", node.name))["metadata"]
                .take();
            let marks = format!("{} {}", metadata["labels"], metadata["annotations"]);
            assert!(!marks.contains("sluice/"), "{marks}");
        }
    }
}

/// One list has both proxies, so that it shows one moment.
fn assert_proxies_run(cluster: &Cluster, ended: &Receiver<()>) {
    let path = format!(
        "/api/v1/namespaces/{}/pods?labelSelector=controller-revision-hash",
        Release::NAMESPACE
    );
    while ended.recv_timeout(Duration::from_millis(300)) == Err(RecvTimeoutError::Timeout) {
        let pods = cluster.api.list_at(&path);
        let is_proxy = |pod: &&Value| {
            let owner = pod["metadata"]["ownerReferences"][0]["name"].as_str();
            matches!(owner, Some("sluice" | "kube-proxy")) && pod["status"]["phase"] == "Running"
        };
        let served = BTreeSet::from_iter(
            pods.iter()
                .filter(is_proxy)
                .map(|pod| pod["spec"]["nodeName"].as_str()),
        );
        assert_eq!(
            served.len(),
            cluster.nodes.len(),
            "only these run a proxy: {served:?}"
        );
    }
}
