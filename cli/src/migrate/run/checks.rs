//! Connections through throwaway Services, which show whether a node still serves.
//!
//! One Service has its endpoint on the node, and one on a peer. Each is tried from a pod of the
//! node, from the node itself, and at the node's NodePort from the peer.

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
use crate::cluster::exec::Output;
use crate::cluster::pod::Pod;
use crate::cluster::service::{Service, family};
use crate::error::{Error, Result};
use crate::migrate::node::Node;
use crate::migrate::report::Results;

/// How the names of the paths that matter most begin.
pub const FROM_A_POD: &str = "from a pod to a cluster IP";

pub struct Checks {
    cluster: Cluster,
    node: Pods,
    peer: Option<Pods>,
    services: Vec<String>,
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
            paths: Vec::new(),
        };
        let local = ("on the node", checks.node.endpoint.clone());
        let remote = checks
            .peer
            .as_ref()
            .map(|it| ("on another node", it.endpoint.clone()));
        for (place, endpoint) in [Some(local), remote].into_iter().flatten() {
            let service = checks.expose(run, &endpoint, "NodePort").await?;
            checks.add_paths(&service, place, &endpoint, node);
        }
        Ok(checks)
    }

    async fn expose(&mut self, run: &Run<'_>, endpoint: &Pod, kind: &str) -> Result<core::Service> {
        let spec = json!({
            "type": kind,
            "ipFamilyPolicy": "PreferDualStack",
            "selector": {NAME: endpoint.id.name},
            "ports": [{"port": PORT}],
        });
        let service: core::Service = run
            .throwaway
            .create(&self.cluster, json!({"spec": spec}))
            .await?;
        self.services.push(service.name_any());
        Ok(service)
    }

    /// Makes a Service that only a running kube-proxy can have in its rules, and gives its addresses.
    pub async fn new_service(&mut self, run: &Run<'_>) -> Result<Vec<SocketAddr>> {
        let endpoint = self.node.endpoint.clone();
        let service = self.expose(run, &endpoint, "ClusterIP").await?;
        Ok(served_addresses(&service, &endpoint))
    }

    fn add_paths(&mut self, service: &core::Service, place: &str, endpoint: &Pod, node: &Node) {
        let spec = service.spec.clone().unwrap_or_default();
        let node_port = spec
            .ports
            .iter()
            .flatten()
            .find_map(|port| port.node_port?.try_into().ok());
        for address in served_addresses(service, endpoint) {
            let ip = address.ip();
            let is_kin = |other: &&IpAddr| other.is_ipv4() == ip.is_ipv4();
            let mut clients = vec![
                (FROM_A_POD, &self.node.endpoint, address),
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

    async fn exec(&self, pod: &str, flag: &str) -> Result<Output> {
        let exec = async || self.cluster.exec(pod, &[PROGRAM, flag]).await.map(Ok);
        wait::within(
            wait::SHORT_PATIENCE,
            &format!("a command in the pod {pod}"),
            exec,
        )
        .await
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

/// The Service's cluster IPs in the families that the endpoint has.
fn served_addresses(service: &core::Service, endpoint: &Pod) -> Vec<SocketAddr> {
    let has_family = |ip: &IpAddr| {
        endpoint
            .id
            .addresses
            .iter()
            .any(|it| it.is_ipv4() == ip.is_ipv4())
    };
    let ips = Service::from(service.clone()).cluster_ips.into_iter();
    ips.filter(has_family).map(|ip| (ip, PORT).into()).collect()
}

fn failure(flag: &str, stderr: &str) -> Error {
    Error::Unanswerable(format!("`sluice {flag}` failed{}", wait::last_line(stderr)))
}
