//! Connections through throwaway Services, which show whether a node still serves.
//!
//! One Service has its endpoint on the node, and one on a peer. Each is tried from a pod of the
//! node, from the node itself, and at the node's NodePort from the peer.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use futures_util::future::{join_all, try_join_all};
use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::json;
use sluice_proto::migrate::{Connections, KubeProxyRules};

use super::pods::{self, PORT, PROGRAM, Source};
use super::throwaway::NAME;
use super::{Run, wait};
use crate::cluster::Cluster;
use crate::cluster::pod::Pod;
use crate::cluster::service::family;
use crate::error::{Error, Result};
use crate::migrate::node::Node;

pub struct Checks {
    cluster: Cluster,
    node: Pods,
    peer: Option<Pods>,
    services: Vec<String>,
    cluster_ips: Vec<SocketAddr>,
    paths: Vec<Path>,
}

/// The two on one node.
struct Pods {
    endpoint: Pod,
    host: Pod,
}

struct Path {
    /// The same in every run, since it is stored.
    name: String,
    client: String,
    address: SocketAddr,
}

/// For each path, why it failed, if it did.
pub type Results = BTreeMap<String, Option<String>>;

impl Checks {
    pub async fn start(
        run: &Run<'_>,
        source: &Source,
        node: &Node,
        peer: Option<&Node>,
    ) -> Result<Self> {
        let cluster = run.context.cluster.within(&run.survey.namespace());
        let start = async |node: &Node| {
            let what = format!("a pod on {}, from {},", node.name, source.image);
            let start = |pod| run.throwaway.start(&cluster, &what, pod);
            let (endpoint, host) = tokio::join!(
                start(pods::endpoint(source, &node.name)),
                start(pods::host(source, &node.name))
            );
            Ok::<_, Error>(Pods {
                endpoint: endpoint?,
                host: host?,
            })
        };
        let mut started = join_all([Some(node), peer].into_iter().flatten().map(start))
            .await
            .into_iter();
        let mut checks = Self {
            node: started.next().expect("the node's")?,
            peer: started.next().transpose()?,
            cluster,
            services: Vec::new(),
            cluster_ips: Vec::new(),
            paths: Vec::new(),
        };
        let local = ("on the node", checks.node.endpoint.clone());
        let remote = checks
            .peer
            .as_ref()
            .map(|it| ("on another node", it.endpoint.clone()));
        for (place, endpoint) in [Some(local), remote].into_iter().flatten() {
            let spec = json!({
                "type": "NodePort",
                "ipFamilyPolicy": "PreferDualStack",
                "selector": {NAME: endpoint.id.name},
                "ports": [{"port": PORT}],
            });
            let service = run
                .throwaway
                .create(&checks.cluster, json!({"spec": spec}))
                .await?;
            checks.add_paths(&service, place, &endpoint, node);
        }
        Ok(checks)
    }

    fn add_paths(&mut self, service: &core::Service, place: &str, endpoint: &Pod, node: &Node) {
        self.services.push(service.name_any());
        let spec = service.spec.clone().unwrap_or_default();
        let node_port = spec
            .ports
            .iter()
            .flatten()
            .find_map(|port| port.node_port?.try_into().ok());
        for ip in spec
            .cluster_ips
            .iter()
            .flatten()
            .filter_map(|ip| ip.parse::<IpAddr>().ok())
        {
            let is_kin = |other: &&IpAddr| other.is_ipv4() == ip.is_ipv4();
            if !endpoint.id.addresses.iter().any(|other| is_kin(&other)) {
                continue;
            }
            let address = SocketAddr::new(ip, PORT);
            self.cluster_ips.push(address);
            let mut clients = vec![
                ("from a pod to a cluster IP", &self.node.endpoint, address),
                ("from the node to a cluster IP", &self.node.host, address),
            ];
            let entrance = node
                .internal_ips
                .iter()
                .find(is_kin)
                .copied()
                .zip(node_port);
            if let Some((peer, entrance)) = self.peer.as_ref().zip(entrance) {
                clients.push((
                    "from another node to the NodePort",
                    &peer.host,
                    entrance.into(),
                ));
            }
            for (way, client, address) in clients {
                self.paths.push(Path {
                    name: format!("{way} ({}, endpoint {place})", family(ip)),
                    client: client.id.name.clone(),
                    address,
                });
            }
        }
    }

    /// One connection on each path.
    pub async fn try_paths(&self) -> Result<Results> {
        let by_client = self.paths.iter().into_group_map_by(|path| &path.client);
        let try_all = async |(client, paths): (&String, Vec<&Path>)| {
            let flag = format!(
                "--connect={}",
                paths.iter().map(|path| path.address).join(",")
            );
            let failures: Connections = self.ask(client, &flag).await?;
            let names = paths.into_iter().map(|path| path.name.clone());
            Ok::<_, Error>(Vec::from_iter(names.zip(failures)))
        };
        let results = try_join_all(by_client.into_iter().map(try_all)).await?;
        Ok(results.into_iter().flatten().collect())
    }

    pub async fn kube_proxy_rules(&self) -> Result<KubeProxyRules> {
        self.ask(&self.node.host.id.name, "--list-kube-proxy").await
    }

    /// These Services are new, so rules that kube-proxy left behind long ago lack them.
    pub async fn is_served_by_kube_proxy(&self) -> Result<bool> {
        let served = self.kube_proxy_rules().await?.addresses;
        Ok(self
            .cluster_ips
            .iter()
            .all(|address| served.contains(address)))
    }

    pub async fn remove_sluices_tables(&self) -> Result<()> {
        let output = self.exec(&self.node.host.id.name, "--cleanup").await?;
        match output.succeeded {
            true => Ok(()),
            false => Err(failure("--cleanup", &output.stderr)),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, pod: &str, flag: &str) -> Result<T> {
        let output = self.exec(pod, flag).await?;
        serde_json::from_str(&output.stdout).map_err(|_| failure(flag, &output.stderr))
    }

    async fn exec(&self, pod: &str, flag: &str) -> Result<crate::cluster::exec::Output> {
        let exec = async || self.cluster.exec(pod, &[PROGRAM, flag]).await.map(Ok);
        wait::until(&format!("a command in the pod {pod}"), exec).await
    }

    pub async fn remove(self) -> Result<()> {
        for service in &self.services {
            self.cluster.delete::<core::Service>(service).await?;
        }
        for Pods { endpoint, host } in [Some(self.node), self.peer].into_iter().flatten() {
            for pod in [endpoint, host] {
                self.cluster.delete::<core::Pod>(&pod.id.name).await?;
            }
        }
        Ok(())
    }
}

fn failure(flag: &str, stderr: &str) -> Error {
    Error::Unanswerable(format!("`sluice {flag}` failed{}", wait::last_line(stderr)))
}
