//! Services, as tests want them and as the API server completes them.

use std::net::IpAddr;

use json_patch::merge;
use serde_json::{Value, json};

use super::client::Api;
use super::resource::{NAMESPACE, Resource};
use crate::network::{Family, Host, Ips, plan};
use crate::traffic::{Frontend, Protocol};

/// A dual-stack Service with port 80 in TCP, UDP and SCTP, until it is told otherwise.
#[derive(Clone, Debug)]
pub struct Service(Value);

/// The ports of a Service or a slice: one number in each protocol, named after the protocol.
pub(super) fn ports(number: u16) -> Value {
    let port = |protocol: Protocol| {
        let protocol = protocol.to_string();
        json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": number})
    };
    json!(Protocol::ALL.map(port))
}

impl Service {
    pub fn new(name: &str) -> Self {
        Self(json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name, "namespace": NAMESPACE},
            "spec": {"ipFamilyPolicy": "RequireDualStack", "ports": ports(plan::SERVICE_PORT)},
        }))
    }

    /// Merges a patch into the object, for whatever has no method.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.0, &patch);
        self
    }

    pub fn spec(self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    pub fn port(self, number: u16) -> Self {
        self.spec(json!({"ports": ports(number)}))
    }

    pub fn single_stack(self, family: Family) -> Self {
        self.spec(json!({"ipFamilyPolicy": "SingleStack", "ipFamilies": [family.to_string()]}))
    }

    pub fn cluster_ips(self, ips: Ips) -> Self {
        self.spec(json!({"clusterIP": ips.v4, "clusterIPs": ips.both()}))
    }

    pub fn node_port(self) -> Self {
        self.spec(json!({"type": "NodePort"}))
    }

    /// Left to itself, the API server gives each protocol its own number when a Service is edited.
    pub fn node_port_at(mut self, number: u16) -> Self {
        let ports = self.0["spec"]["ports"].as_array_mut().expect("ports");
        ports
            .iter_mut()
            .for_each(|port| port["nodePort"] = number.into());
        self.node_port()
    }

    pub fn external_ips(self, ips: Ips) -> Self {
        self.spec(json!({"externalIPs": ips.both()}))
    }

    pub fn load_balancer(self, ips: Ips) -> Self {
        self.ingress(json!(ips.both().map(|ip| json!({"ip": ip}))))
    }

    /// Makes it a LoadBalancer Service with these entries in its status.
    pub fn ingress(self, entries: Value) -> Self {
        self.spec(json!({"type": "LoadBalancer"}))
            .with(json!({"status": {"loadBalancer": {"ingress": entries}}}))
    }

    /// Gives it a frontend of every kind: a NodePort, external IPs and load balancer IPs.
    pub fn exposed(self) -> Self {
        self.external_ips(plan::PUBLIC.nth(1))
            .load_balancer(plan::PUBLIC.nth(2))
    }

    pub fn source_ranges(self, ranges: impl IntoIterator<Item = String>) -> Self {
        self.spec(json!({"loadBalancerSourceRanges": Vec::from_iter(ranges)}))
    }

    pub fn internal_local(self) -> Self {
        self.spec(json!({"internalTrafficPolicy": "Local"}))
    }

    pub fn external_local(self) -> Self {
        self.spec(json!({"externalTrafficPolicy": "Local"}))
    }

    pub fn affinity(self, timeout_seconds: u32) -> Self {
        self.spec(json!({
            "sessionAffinity": "ClientIP",
            "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": timeout_seconds}},
        }))
    }

    /// `mode` is `enabled`, `observe` or `disabled`.
    pub fn failover(self, mode: &str) -> Self {
        self.annotated("sluice/failover", mode)
    }

    pub fn annotated(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    pub fn object(&self) -> &Value {
        &self.0
    }
}

impl Api {
    /// Creates or updates a Service, and its status if it has one.
    #[track_caller]
    pub fn put_service(&self, service: &Service) -> Served {
        let path = Resource::Services.path_of(&service.0);
        let stored = self.apply(&path, &service.0);
        Served(match service.0.get("status") {
            Some(status) => self.patch(&format!("{path}/status"), &json!({"status": status})),
            None => stored,
        })
    }
}

/// A Service as the API server stored it. Its frontends are those of its first port's number.
#[derive(Clone, Debug)]
pub struct Served(pub Value);

impl Served {
    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().expect("a name")
    }

    pub fn path(&self) -> String {
        Resource::Services.path_of(&self.0)
    }

    pub fn cluster_ip(&self) -> Frontend {
        self.frontend(self.array("/spec/clusterIPs").iter())
    }

    pub fn external_ip(&self) -> Frontend {
        self.frontend(self.array("/spec/externalIPs").iter())
    }

    pub fn load_balancer(&self) -> Frontend {
        let ingress = self.array("/status/loadBalancer/ingress");
        self.frontend(ingress.iter().filter_map(|entry| entry.get("ip")))
    }

    pub fn node_port(&self, node: &Host) -> Frontend {
        node.ips.port(self.node_port_number())
    }

    /// All external frontends of a Service that is [`Service::exposed`].
    pub fn external(&self, node: &Host) -> Frontend {
        self.node_port(node)
            .and(&self.external_ip())
            .and(&self.load_balancer())
    }

    pub fn node_port_number(&self) -> u16 {
        self.number("/spec/ports/0/nodePort")
    }

    pub fn health_check_port(&self) -> u16 {
        self.number("/spec/healthCheckNodePort")
    }

    fn frontend<'a>(&self, ips: impl Iterator<Item = &'a Value>) -> Frontend {
        let parse = |ip: &Value| ip.as_str()?.parse::<IpAddr>().ok();
        let ips = ips.map(|ip| parse(ip).unwrap_or_else(|| panic!("{ip} is no address")));
        Frontend::new(ips, self.number("/spec/ports/0/port"))
    }

    fn array(&self, pointer: &str) -> &[Value] {
        let array = self.0.pointer(pointer).and_then(Value::as_array);
        array.unwrap_or_else(|| panic!("{} has no {pointer}", self.name()))
    }

    fn number(&self, pointer: &str) -> u16 {
        let number = self.0.pointer(pointer).and_then(Value::as_u64);
        let number = number.and_then(|number| number.try_into().ok());
        number.unwrap_or_else(|| panic!("{} has no {pointer}", self.name()))
    }
}
