//! Services and ServiceCIDRs.

use std::net::IpAddr;
use std::time::Duration;

use itertools::Itertools;
use sluice_engine::routing::{Change, Policy, Service, ServiceCidr, ServicePort, Update};
use sluice_proto::kubernetes::{self as wire, ObjectMeta};
use sluice_proto::netlink::Family;

use super::annotations::Annotations;
use super::{Remarks, Resource, is_label, port_number};
use crate::address::parse_ip;
use crate::config::Config;

impl Resource for Service {
    type Wire = wire::Service;

    const KIND: &str = "Service";
    const API: &str = "/api/v1";
    const PLURAL: &str = "services";
    const UPDATE: fn(Change<Self>) -> Update = Update::Services;

    /// Headless Services are dropped here: servers before 1.31 refuse a selector for them.
    fn selector(_: &Config) -> Option<(&'static str, String)> {
        let other_proxy = "!service.kubernetes.io/service-proxy-name";
        Some(("labelSelector", other_proxy.to_owned()))
    }

    fn metadata(wire: &mut Self::Wire) -> &mut ObjectMeta {
        &mut wire.metadata
    }

    fn convert(
        wire: &Self::Wire,
        config: &Config,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, String> {
        let wire::Service { metadata, spec, .. } = wire;
        if spec.r#type == "ExternalName" || matches!(&*spec.cluster_ip, "" | "None") {
            return Ok(None);
        }
        if !is_label(&metadata.namespace) || !is_label(&metadata.name) {
            return Err("its name or namespace is not a DNS label".to_owned());
        }
        let ingress = wire.status.load_balancer.ingress.iter();
        let ingress = ingress.filter(|i| !i.ip.is_empty() && matches!(&*i.ip_mode, "" | "VIP"));
        let external_ips = spec.external_ips.iter().filter(|_| config.external_ips);
        let external_policy = policy(&spec.external_traffic_policy);
        let checked = spec.r#type == "LoadBalancer" && external_policy == Policy::Local;
        // Ranges that are all invalid admit nobody. Like kube-proxy, this ignores the older
        // annotation, which is for the load balancer itself.
        let ranges = &spec.load_balancer_source_ranges;
        let mut annotations = Annotations { metadata, remarks };
        let failover = annotations.failover().unwrap_or(config.failover);
        let balance = annotations.balance(config.hash());
        let service = Self {
            created: metadata.creation_timestamp.seconds,
            cluster_ips: cluster_ips(spec)?,
            external_ips: remarks.ips("the external IP", external_ips),
            load_balancer_ips: remarks.ips("the load balancer IP", ingress.map(|i| &i.ip)),
            source_ranges: (!ranges.is_empty()).then(|| remarks.cidrs("the source range", ranges)),
            ports: ports(spec, remarks),
            internal_policy: policy(&spec.internal_traffic_policy),
            external_policy,
            affinity: affinity(spec),
            health_check_port: port_number(spec.health_check_node_port).filter(|_| checked),
            failover,
            balance,
        };
        for closed in service.closed_ips() {
            remarks.add(format!("{closed}: {}", closed.fix()));
        }
        Ok(Some(service))
    }
}

fn cluster_ips(spec: &wire::ServiceSpec) -> Result<Vec<IpAddr>, String> {
    let texts = match &spec.cluster_ips[..] {
        [] => std::slice::from_ref(&spec.cluster_ip),
        texts => texts,
    };
    let parse = |text: &String| {
        parse_ip(text).ok_or_else(|| format!("the cluster IP \"{text:.80}\" is not an IP address"))
    };
    let ips: Vec<_> = texts.iter().map(parse).try_collect()?;
    let mut ips: Vec<_> = ips.into_iter().unique_by(|ip| Family::of(*ip)).collect();
    ips.shrink_to_fit();
    Ok(ips)
}

fn ports(spec: &wire::ServiceSpec, remarks: &mut Remarks) -> Vec<ServicePort> {
    let ports = spec.ports.iter().filter_map(|wire| {
        let (name, port) = remarks.port(&wire.name, &wire.protocol, wire.port)?;
        let node_port = port_number(wire.node_port);
        Some(ServicePort {
            name,
            port,
            node_port,
        })
    });
    let mut ports: Vec<_> = ports.unique_by(|port| port.name.clone()).collect();
    ports.shrink_to_fit();
    ports
}

fn policy(name: &str) -> Policy {
    match name {
        "Local" => Policy::Local,
        _ => Policy::Cluster,
    }
}

fn affinity(spec: &wire::ServiceSpec) -> Option<Duration> {
    const DEFAULT_SECONDS: u64 = 10_800;
    let seconds = spec.session_affinity_config.client_ip.timeout_seconds;
    let seconds = seconds
        .and_then(|s| u64::try_from(s).ok())
        .filter(|&s| s > 0);
    let timeout = Duration::from_secs(seconds.unwrap_or(DEFAULT_SECONDS));
    (spec.session_affinity == "ClientIP").then_some(timeout)
}

impl Resource for ServiceCidr {
    type Wire = wire::ServiceCidr;

    const KIND: &str = "ServiceCIDR";
    const API: &str = "/apis/networking.k8s.io/v1";
    const PLURAL: &str = "servicecidrs";
    const OPTIONAL: bool = true;
    const UPDATE: fn(Change<Self>) -> Update = Update::ServiceCidrs;

    fn selector(_: &Config) -> Option<(&'static str, String)> {
        None
    }

    fn metadata(wire: &mut Self::Wire) -> &mut ObjectMeta {
        &mut wire.metadata
    }

    fn convert(
        wire: &Self::Wire,
        _: &Config,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, String> {
        let cidrs = remarks.cidrs("the range", &wire.spec.cidrs);
        Ok(Some(Self { cidrs }))
    }
}
