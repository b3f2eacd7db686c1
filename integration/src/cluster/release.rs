//! Sluice as the chart installs it, and kube-proxy on the nodes that are left to it.

use std::process::{Command, Output};

use serde_json::{Value, json};
use sluice_proto::admin::{self, Entry};

use super::kubectl::{Kubectl, Tunnel};
use super::objects::{Node, Pod};
use super::programs::{deploy_path, run};
use super::provider::Provider;
use super::settings::resources;
use crate::api::Api;
use crate::bed::Proxy;
use crate::journal;
use crate::json::text;
use crate::metrics::Metrics;
use crate::network::{Family, plan};
use crate::wait::patiently;

/// Its value names the proxy that a node is to run.
const LABEL: &str = "service-proxy";

const SLUICE: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/sluice";

pub struct Release<'a> {
    pub(super) api: &'a Api,
    pub(super) kubectl: &'a Kubectl,
    pub(super) nodes: &'a [Node],
    pub(super) provider: &'a Provider,
}

impl Release<'_> {
    pub const NAMESPACE: &'static str = "kube-system";
    pub const IMAGE: &'static str = "localhost/sluice:first";
    pub const KUBE_PROXY: &'static str =
        "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

    pub(super) fn set_up(&self) {
        for node in self.nodes {
            self.assign(node, Some("sluice"));
        }
        self.install(&[]);
        self.wait_for_rollout();
        match self.provider {
            Provider::Sandboxed(_) => self.deploy_kube_proxy(),
            // kubeadm has installed its own.
            Provider::Kind(_) => {
                self.kube_proxy_everywhere(false);
                patiently("kube-proxy to leave, and its rules to go", || {
                    let mut nodes = self.nodes.iter();
                    nodes
                        .find(|node| self.has_rules(node, "kube-proxy"))
                        .map_or(Ok(()), Err)
                });
            }
        }
    }

    /// From a migration of every node to Sluice, back to how [`Self::set_up`] left things.
    pub fn undo_migration(&self) {
        for node in self.nodes {
            self.assign(node, Some("sluice"));
        }
        self.kube_proxy_everywhere(false);
        let annotations = json!({"sluice/nodes": null});
        self.api
            .patch(SLUICE, &json!({"metadata": {"annotations": annotations}}));
        // On all nodes at once, for speed. That is no part of the pod, so it changes back for free.
        self.install(&["rollout.maxSurge=100%,rollout.minReadySeconds=0"]);
        self.wait_for_rollout();
        self.install(&[]);
    }

    /// For kubeadm's kube-proxy, while it has no pod.
    pub fn set_mode_of_kube_proxy(&self, mode: &str) {
        let path = "/api/v1/namespaces/kube-system/configmaps/kube-proxy";
        let text = self.api.get(path)["data"]["config.conf"].take();
        let mut config: Value =
            serde_saphyr::from_str(text.as_str().expect("a file")).expect("YAML");
        config["mode"] = mode.into();
        self.api
            .patch(path, &json!({"data": {"config.conf": config.to_string()}}));
    }

    /// Runs a Helm command that must succeed.
    pub fn helm(&self, arguments: &[&str]) -> String {
        let mut helm = self.kubectl.command("helm");
        run(helm.args(["--namespace", Self::NAMESPACE]).args(arguments))
    }

    /// Installs or upgrades, with some values changed by `NAME=VALUE`, and waits for nothing.
    pub fn install(&self, values: &[&str]) {
        let usual = format!(
            "image.repository=localhost/sluice,image.tag=first,apiServer={},nodeSelector.{LABEL}=sluice,\
             config.clusterCIDR={},rollout.minReadySeconds=1",
            self.provider.api_server(),
            plan::PODS.cidr(Family::V4),
        );
        let chart = deploy_path("chart").display().to_string();
        let mut arguments = vec!["upgrade", "--install", "sluice", &chart, "--set", &usual];
        arguments.extend(values.iter().flat_map(|value| ["--set", value]));
        self.helm(&arguments);
    }

    pub fn agents(&self) -> Vec<Pod> {
        let selector = "app.kubernetes.io/name=sluice";
        Pod::list(self.api, Self::NAMESPACE, selector)
    }

    pub fn kube_proxies(&self) -> Vec<Pod> {
        Pod::list(self.api, Self::NAMESPACE, "k8s-app=kube-proxy")
    }

    /// Waits until each node has one agent, which is ready and up to date.
    #[track_caller]
    pub fn wait_for_rollout(&self) -> Vec<Pod> {
        let (api, count) = (self.api, self.nodes.len());
        let _logs = self.logs_on_failure();
        patiently("Sluice's rollout", || {
            let set = api.get(SLUICE);
            let (status, agents) = (&set["status"], self.agents());
            let done = status["observedGeneration"] == set["metadata"]["generation"]
                && status["updatedNumberScheduled"] == count
                && agents.len() == count
                && agents.iter().all(|pod| pod.ready && !pod.terminating);
            if done { Ok(agents) } else { Err(agents) }
        })
    }

    /// Shows the proxies' pods and logs if the test fails while this is held.
    pub fn logs_on_failure(&self) -> impl Drop + use<> {
        struct Guard([Command; 3]);
        impl Drop for Guard {
            fn drop(&mut self) {
                for command in self.0.iter_mut().filter(|_| std::thread::panicking()) {
                    let _ = command.status();
                }
            }
        }
        let lines = [
            "get pods,events -owide",
            "logs --prefix --tail=30 --all-containers -l app.kubernetes.io/name=sluice",
            "logs --prefix --tail=15 -l k8s-app=kube-proxy",
        ];
        Guard(lines.map(|line| {
            let mut kubectl = self.kubectl.command("kubectl");
            kubectl.args(["-n", Self::NAMESPACE]).args(line.split(' '));
            kubectl
        }))
    }

    /// Reaches a port on the loopback interface of an agent's node.
    pub fn port_forward(&self, agent: &Pod, port: u16) -> Tunnel {
        self.kubectl
            .port_forward(Self::NAMESPACE, &agent.name, port)
    }

    pub fn metrics(&self, agent: &Pod) -> Metrics {
        let tunnel = self.port_forward(agent, Proxy::METRICS_PORT);
        Metrics::parse(&tunnel.get("/metrics"))
    }

    pub fn journal(&self, node: &str) -> Vec<Entry> {
        let agent = self.agents().into_iter().find(|agent| agent.node == node);
        let tunnel = self.port_forward(&agent.expect("an agent"), admin::PORT);
        journal::entries(&tunnel.get("/v1/journal"))
    }

    /// Cuts an agent's hand-over short. The kubelet does not shorten a grace period that has begun.
    pub fn interrupt(&self, agent: &Pod) {
        let pod = self.api.get(&format!(
            "/api/v1/namespaces/{}/pods/{}",
            Self::NAMESPACE,
            agent.name
        ));
        let id = text(&pod["status"]["containerStatuses"][0]["containerID"]);
        let id = id.trim_start_matches("containerd://");
        self.provider
            .ctr(&agent.node, &["tasks", "kill", "--signal=SIGINT", id]);
    }

    /// Labels a node: `sluice` for Sluice, no label for kube-proxy, anything else for neither.
    pub fn assign(&self, node: &Node, proxy: Option<&str>) {
        let patch = json!({"metadata": {"labels": {LABEL: proxy}}});
        let path = format!("/api/v1/nodes/{}", node.name);
        self.api.patch(&path, &patch);
    }

    /// Lets kube-proxy run on every node, or again only on those without the label.
    pub fn kube_proxy_everywhere(&self, everywhere: bool) {
        let affinity = (!everywhere).then(unlabelled_nodes);
        let patch = json!({"spec": {"template": {"spec": {"affinity": affinity}}}});
        self.api.patch(Self::KUBE_PROXY, &patch);
    }

    /// Whether a node has rules of `sluice` or of `kube-proxy`, in any family and mode.
    pub fn has_rules(&self, node: &Node, proxy: &str) -> bool {
        let chains = self.provider.nft(&node.name, "list chains");
        let is_of_iptables_mode =
            |word: &str| proxy == "kube-proxy" && word.starts_with("KUBE-SVC-");
        chains
            .split_whitespace()
            .any(|word| word == proxy || is_of_iptables_mode(word))
    }

    /// Runs `deploy/cleanup.sh` for `sluice` or `kube-proxy`.
    pub fn clean_up(&self, proxy: &str, nodes: &[Node]) -> Output {
        let kube_proxy = self.api.get(Self::KUBE_PROXY);
        let image = match proxy {
            "sluice" => Self::IMAGE,
            _ => text(&kube_proxy["spec"]["template"]["spec"]["containers"][0]["image"]),
        };
        let mut script = self.kubectl.command(deploy_path("cleanup.sh"));
        let names = nodes.iter().map(|node| &node.name);
        let output = script.args([proxy, image]).args(names).output();
        output.expect("run cleanup.sh")
    }

    fn deploy_kube_proxy(&self) {
        let (api, metadata) = (self.api, json!({"name": "kube-proxy"}));
        let accounts = "/api/v1/namespaces/kube-system/serviceaccounts";
        api.create_at(accounts, &json!({"metadata": metadata}));
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", "name": "system:node-proxier"},
            "subjects": [{"kind": "ServiceAccount", "name": "kube-proxy", "namespace": Self::NAMESPACE}],
        });
        let bindings = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
        api.create_at(bindings, &binding);

        let server = self.provider.api_server();
        let (host, port) = server["https://".len()..].split_once(':').expect("a port");
        let container = json!({
            "name": "kube-proxy",
            "image": "localhost/kube-proxy:suite",
            "resources": resources(),
            "args": [
                "--proxy-mode=nftables",
                "--hostname-override=$(NODE)",
                format!("--cluster-cidr={}", plan::PODS.cidr(Family::V4)),
                // The size of the conntrack table is the whole machine's.
                "--conntrack-max-per-core=0",
            ],
            "env": [
                {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
                {"name": "KUBERNETES_SERVICE_HOST", "value": host},
                {"name": "KUBERNETES_SERVICE_PORT", "value": port},
            ],
            "securityContext": {"privileged": true},
        });
        let pod = json!({
            "serviceAccountName": "kube-proxy",
            "hostNetwork": true,
            "dnsPolicy": "Default",
            "tolerations": [{"operator": "Exists"}],
            "affinity": unlabelled_nodes(),
            "containers": [container],
        });
        let labels = json!({"k8s-app": "kube-proxy"});
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        let (collection, _) = Self::KUBE_PROXY.rsplit_once('/').expect("a path");
        api.create_at(collection, &json!({"metadata": metadata, "spec": spec}));
    }
}

fn unlabelled_nodes() -> Value {
    let terms = json!([{"matchExpressions": [{"key": LABEL, "operator": "DoesNotExist"}]}]);
    let required = json!({"nodeSelectorTerms": terms});
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}})
}
