//! All that a drill reads and checks before it changes anything.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use sluice_proto::drill::Plan;

use crate::cluster::Cluster;
use crate::cluster::pod::Pod;
use crate::cluster::service::{Port, Service};
use crate::context::Context;
use crate::drill::options::Options;
use crate::drill::receipt::file;
use crate::drill::receipt::format::{Settings, Subject};
use crate::drill::record::{self, Record};
use crate::drill::workload::{self, Workload};
use crate::error::{Error, Result};
use crate::fleet::{self, Node};

const LARGEST_CACERT: u64 = 1 << 20;

/// What does not depend on the Deployment.
pub struct Setup<'a> {
    pub drill: String,
    pub options: &'a Options,
    pub nodes: Vec<Node>,
    pub image: String,
    context: Option<String>,
    authorities: Option<String>,
}

/// The Deployment that is to be rolled, and the Service that leads to it.
pub struct Target<'a> {
    pub setup: &'a Setup<'a>,
    pub workload: Workload,
    pub service: Service,
    /// The whole of it, for the twin.
    pub original: core::Service,
    pub port: Port,
    pub subject: Subject,
}

impl<'a> Setup<'a> {
    pub async fn gather(context: &Context, options: &'a Options, drill: String) -> Result<Self> {
        let read = |path: &Path| file::read_text(path, LARGEST_CACERT);
        let authorities = options.cacert.as_deref().map(read).transpose()?;
        let nodes = fleet::discover(context).await?;
        let agent = nodes.iter().find_map(|node| node.agents.first());
        let no_agent = || Error::Unanswerable("no selected node has a Sluice agent".to_owned());
        let agent = agent.ok_or_else(no_agent)?;
        let image = match &options.image {
            Some(image) => image.clone(),
            None => {
                let cluster = context.cluster.within(&agent.namespace);
                let spec = cluster.get::<core::Pod>(&agent.name).await?.spec;
                let image = spec.and_then(|spec| spec.containers.into_iter().next()?.image);
                image_beside(&image.unwrap_or_default())
            }
        };
        Ok(Self {
            drill,
            options,
            nodes,
            image,
            context: context.options.connection.context.clone(),
            authorities,
        })
    }

    pub fn client_labels(&self) -> BTreeMap<String, String> {
        let mut labels = record::labels(&self.drill);
        labels.extend(self.options.client_label.iter().cloned());
        labels
    }

    pub fn settings(&self) -> Settings {
        let options = self.options;
        let url = options.url.as_ref();
        let path = url.map(|url| match url.query() {
            Some(query) => format!("{}?{query}", url.path()),
            None => url.path().to_owned(),
        });
        Settings {
            url: url.map(ToString::to_string),
            path: path.unwrap_or_else(|| options.path.clone()),
            slow_path: options.slow_path().map(str::to_owned),
            rate: options.rate,
            persistent_connections: options.connections,
            patience_seconds: options.patience.as_secs_f64(),
            direct: options.direct,
            reduced_capacity: options.reduced_capacity,
            slow_routing_seconds: options.slow_routing.map(|lag| lag.as_secs_f64()),
            max_errors: options.max_errors,
            client_image: self.image.clone(),
            client_node: String::new(),
            context: self.context.clone(),
        }
    }
}

impl<'a> Target<'a> {
    pub async fn inspect(context: &Context, setup: &'a Setup<'a>, name: &str) -> Result<Self> {
        let cluster = &context.cluster;
        let options = setup.options;
        let workload = Workload::from(cluster.get::<Deployment>(name).await?);
        let originals = cluster.list::<core::Service>(&cluster.here()).await?;
        let all = originals.iter().cloned().map(Service::from).collect_vec();
        let service = workload.service(&all, options.service.as_deref());
        let service = service.map_err(Error::Unanswerable)?;
        let port =
            workload::port(&service, options.port.as_deref()).map_err(Error::Unanswerable)?;
        let mut originals = originals.into_iter();
        let original = originals.find(|one| one.name_any() == service.name);
        let original = original.expect("the list that it was chosen from");
        let subject = workload.subject(&service, &port, &target_port(&original, &port));

        let earlier = record::name_for(&workload.uid);
        if cluster.find::<core::ConfigMap>(&earlier).await?.is_some() {
            return Err(taken(&subject));
        }
        if let Some(objection) = objection(setup, &workload, &all) {
            return Err(Error::Unanswerable(objection));
        }
        check_permissions(cluster, options).await?;
        Ok(Self {
            setup,
            workload,
            service,
            original,
            port,
            subject,
        })
    }

    pub fn record(&self, now: Timestamp) -> Record {
        let Setup { drill, options, .. } = self.setup;
        let twin = options.slow_routing.is_some();
        let stamp = format!("{now:.3}");
        Record::new(drill, &self.workload, stamp, options.reduced_capacity, twin)
    }

    /// `cluster_ip` is that of the Service or of its twin.
    pub fn plan(&self, cluster_ip: IpAddr) -> Plan {
        let options = self.setup.options;
        let settings = self.setup.settings();
        let url = options.url.as_ref();
        let tls = url.is_some_and(|url| url.scheme_str() == Some("https"));
        let (host, port, name) = match url.and_then(|url| url.authority()) {
            Some(place) => {
                let port = place.port_u16().unwrap_or(if tls { 443 } else { 80 });
                let host = place.host().trim_matches(['[', ']']);
                (host.to_owned(), port, place.to_string())
            }
            None => {
                let address = SocketAddr::new(cluster_ip, self.port.number);
                let name = format!("{}.{}.svc", self.service.name, self.service.namespace);
                let name = match address.port() {
                    80 => name,
                    port => format!("{name}:{port}"),
                };
                (address.ip().to_string(), address.port(), name)
            }
        };
        let mut headers = options.header.clone();
        if !headers.iter().any(|(name, _)| name == "host") {
            headers.push(("host".to_owned(), name));
        }
        Plan {
            drill: self.setup.drill.clone(),
            host,
            port,
            tls,
            authorities: self.setup.authorities.clone(),
            headers,
            pod_header: options.pod_header.as_ref().map(ToString::to_string),
            path: settings.path,
            slow_path: settings.slow_path,
            rate: options.rate,
            persistent_connections: options.connections,
            patience: options.patience,
            slow_patience: options.slow_patience,
        }
    }
}

/// Why the drill cannot work, or would do harm.
fn objection(setup: &Setup, workload: &Workload, services: &[Service]) -> Option<String> {
    if let Some(objection) = workload.objection() {
        return Some(objection);
    }
    if setup.options.reduced_capacity && record::reduced(workload).is_none() {
        return Some("the strategy Recreate has no surge to take away".to_owned());
    }
    let client = Pod {
        labels: setup.client_labels(),
        ..Pod::default()
    };
    let selector = match services.iter().find(|service| service.selects(&client)) {
        Some(service) => format!("the Service {}", service.name),
        None if workload.owns(&client) => format!("the Deployment {}", workload.name),
        None => return None,
    };
    Some(format!(
        "{selector} would select the client pod by its labels"
    ))
}

pub fn taken(subject: &Subject) -> Error {
    let namespace = &subject.namespace;
    let deployment = &subject.deployment;
    Error::Unanswerable(format!(
        "another drill of {deployment} is running, or has not been cleaned up: \
         see `kubectl sluice drill deploy/{deployment} -n {namespace} --cleanup --dry-run`"
    ))
}

/// Above all, the drill must be able to remove what it makes.
async fn check_permissions(cluster: &Cluster, options: &Options) -> Result<()> {
    let both = ["create", "delete"];
    cluster.require::<Deployment>(&["patch"]).await?;
    cluster.require::<core::ConfigMap>(&both).await?;
    cluster.require::<core::Pod>(&both).await?;
    if options.slow_routing.is_some() {
        cluster.require::<core::Service>(&both).await?;
        let verbs = ["create", "patch", "delete"];
        cluster.require::<EndpointSlice>(&verbs).await?;
    }
    Ok(())
}

pub fn target_port(service: &core::Service, port: &Port) -> IntOrString {
    let spec = service.spec.as_ref();
    let mut ports = spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    let own = ports.find(|own| own.name.as_deref().unwrap_or_default() == port.name);
    let given = own.and_then(|own| own.target_port.clone());
    given.unwrap_or(IntOrString::Int(port.number.into()))
}

/// As `cargo xtask image` names it. A digest is the agent's own, and of no use here.
fn image_beside(agent: &str) -> String {
    let name = agent.split('@').next().unwrap_or(agent);
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (repository, tag) = tagged.unwrap_or((name, env!("CARGO_PKG_VERSION")));
    format!("{repository}-drill:{tag}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_is_beside_the_agents() {
        let own = concat!("r.test:5000/sluice-drill:", env!("CARGO_PKG_VERSION"));
        for (agent, expected) in [
            ("r.test/sluice:1.2", "r.test/sluice-drill:1.2"),
            (
                "r.test:5000/sluice:1.2@sha256:ab",
                "r.test:5000/sluice-drill:1.2",
            ),
            ("r.test:5000/sluice@sha256:ab", own),
        ] {
            assert_eq!(image_beside(agent), expected);
        }
    }
}
