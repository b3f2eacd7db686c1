//! What matters of a Deployment, and which Service leads to it.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentCondition, DeploymentSpec};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use super::receipt::format::{Container, Subject};
use crate::cluster::pod::Pod;
use crate::cluster::service::{Port, Service};
use crate::summary::names;

const DEFAULT_GRACE_SECONDS: u32 = 30;

/// `maxSurge` and `maxUnavailable`.
pub type Limits = (IntOrString, IntOrString);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub version: String,
    pub managers: Vec<ManagedFieldsEntry>,
    pub spec: DeploymentSpec,
    pub observed_generation: i64,
    /// Of those that are not terminating.
    pub pods: i32,
    pub updated: i32,
    pub available: i32,
    /// The controller's words, once the progress deadline has passed.
    pub stalled: Option<String>,
    /// Its words while it cannot create pods.
    pub blocked: Option<String>,
}

impl From<Deployment> for Workload {
    fn from(deployment: Deployment) -> Self {
        let name = deployment.name_any();
        let metadata = deployment.metadata;
        let status = deployment.status.unwrap_or_default();
        let message = |test: fn(&DeploymentCondition) -> bool| {
            let condition = status.conditions.iter().flatten().find(|c| test(c))?;
            Some(condition.message.clone().unwrap_or_default())
        };
        Self {
            name,
            uid: metadata.uid.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            managers: metadata.managed_fields.unwrap_or_default(),
            spec: deployment.spec.unwrap_or_default(),
            observed_generation: status.observed_generation.unwrap_or_default(),
            pods: status.replicas.unwrap_or_default(),
            updated: status.updated_replicas.unwrap_or_default(),
            available: status.available_replicas.unwrap_or_default(),
            stalled: message(|c| c.reason.as_deref() == Some("ProgressDeadlineExceeded")),
            blocked: message(|c| c.type_ == "ReplicaFailure" && c.status == "True"),
        }
    }
}

impl Workload {
    pub fn replicas(&self) -> i32 {
        self.spec.replicas.unwrap_or(1)
    }

    pub fn is_paused(&self) -> bool {
        self.spec.paused == Some(true)
    }

    pub fn is_observed(&self) -> bool {
        self.observed_generation >= self.generation
    }

    pub fn is_rolled_out(&self) -> bool {
        self.is_observed() && [self.pods, self.updated, self.available] == [self.replicas(); 3]
    }

    /// Why a drill would do harm, or measure something else.
    pub fn objection(&self) -> Option<String> {
        let why = if self.is_paused() {
            "it is paused".to_owned()
        } else if self.replicas() == 0 {
            "it has no replicas".to_owned()
        } else if self.is_rolled_out() {
            return None;
        } else {
            format!(
                "it is not at rest: of {} replicas, {} are up to date and {} available",
                self.replicas(),
                self.updated,
                self.available
            )
        };
        Some(format!("cannot roll the Deployment {}: {why}", self.name))
    }

    pub fn owns(&self, pod: &Pod) -> bool {
        let selector = Selector::try_from(self.spec.selector.clone());
        selector.is_ok_and(|selector| selector.matches(&pod.labels))
    }

    pub fn pod_spec(&self) -> core::PodSpec {
        self.spec.template.spec.clone().unwrap_or_default()
    }

    /// `None` for the strategy Recreate.
    pub fn surge_and_unavailable(&self) -> Option<Limits> {
        let rolling = self.spec.strategy.clone()?.rolling_update?;
        rolling.max_surge.zip(rolling.max_unavailable)
    }

    /// As the controller counts: a share of the surge rounds up, and one of the unavailable down.
    pub fn may_lose_every_pod(&self, limits: Option<&Limits>) -> bool {
        let hundredths = |value: &IntOrString| match value {
            IntOrString::Int(pods) => i64::from(*pods) * 100,
            IntOrString::String(share) => {
                share.trim_end_matches('%').parse().unwrap_or(0) * i64::from(self.replicas())
            }
        };
        limits.is_none_or(|(surge, unavailable)| {
            let least = i64::from(hundredths(surge) == 0);
            (hundredths(unavailable) / 100).max(least) >= self.replicas().into()
        })
    }

    /// The Service that is named, or else the only one that the agents route to these pods.
    pub fn service(&self, all: &[Service], named: Option<&str>) -> Result<Service, String> {
        let metadata = self.spec.template.metadata.clone().unwrap_or_default();
        let labels: BTreeMap<_, _> = metadata.labels.unwrap_or_default();
        let pod = Pod {
            labels,
            ..Pod::default()
        };
        let fits = |service: &&Service| {
            let wanted = named.is_none_or(|name| name == service.name);
            wanted && service.unserved.is_none() && service.selects(&pod)
        };
        let ours = &self.name;
        match (&all.iter().filter(fits).collect_vec()[..], named) {
            ([one], _) => Ok((*one).clone()),
            ([], None) => Err(format!(
                "no Service with a cluster IP selects the pods of the Deployment {ours}"
            )),
            ([], Some(name)) => Err(format!(
                "no Service {name} with a cluster IP selects the pods of the Deployment {ours}"
            )),
            (several, _) => {
                let list = names(&several.iter().map(|s| &s.name).collect_vec());
                Err(format!("choose a Service with --service: {list}"))
            }
        }
    }

    /// `target` is the Service port's `targetPort`.
    pub fn subject(&self, service: &Service, port: &Port, target: &IntOrString) -> Subject {
        let spec = self.pod_spec();
        let serves = |container: &&core::Container| {
            let mut ports = container.ports.iter().flatten();
            ports.any(|port| match target {
                IntOrString::Int(number) => port.container_port == *number,
                IntOrString::String(name) => port.name.as_ref() == Some(name),
            })
        };
        let containers = spec.containers.iter().sorted_by_key(|c| !serves(c));
        let grace = spec.termination_grace_period_seconds;
        let grace = grace.map(|seconds| u32::try_from(seconds).unwrap_or(u32::MAX));
        Subject {
            namespace: service.namespace.clone(),
            deployment: self.name.clone(),
            service: service.name.clone(),
            port: port.number,
            replicas: self.replicas(),
            strategy: match self.surge_and_unavailable() {
                Some((surge, unavailable)) => {
                    let [surge, unavailable] = [&surge, &unavailable].map(amount);
                    format!("maxSurge {surge}, maxUnavailable {unavailable}")
                }
                None => "Recreate".to_owned(),
            },
            grace_seconds: grace.unwrap_or(DEFAULT_GRACE_SECONDS),
            containers: containers.map(container).collect(),
        }
    }
}

/// The TCP port that is named, or the only one, or else the one that is plainly HTTP's.
pub fn port(service: &Service, named: Option<&str>) -> Result<Port, String> {
    let tcp = service.ports.iter().filter(|port| port.protocol == "TCP");
    let tcp = tcp.collect_vec();
    let called = |name: &str| {
        let mut ports = tcp.iter().copied();
        ports.find(|port| port.name == name || port.number.to_string() == name)
    };
    let port = match (named, &tcp[..]) {
        (Some(name), _) => called(name),
        (None, [only]) => Some(*only),
        (None, _) => called("http").or_else(|| called("80")),
    };
    if let Some(port) = port {
        return Ok(port.clone());
    }
    let name = &service.name;
    let is_meant = |port: &&Port| match named {
        Some(named) => port.name == named || port.number.to_string() == named,
        None => tcp.is_empty(),
    };
    let list = tcp.iter().map(|port| port.number).join(", ");
    Err(match (service.ports.iter().find(is_meant), named) {
        (
            Some(Port {
                number, protocol, ..
            }),
            _,
        ) => format!(
            "{protocol} is not supported: a drill speaks HTTP over TCP, and port {number} of the Service {name} is {protocol}"
        ),
        (None, Some(named)) if tcp.is_empty() => format!("the Service {name} has no port {named}"),
        (None, Some(named)) => {
            format!("the Service {name} has no port {named}; its TCP ports are {list}")
        }
        (None, None) => format!("choose a port of the Service {name} with --port: {list}"),
    })
}

pub fn amount(value: &IntOrString) -> String {
    match value {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(text) => text.clone(),
    }
}

/// A hook's command stays out of the receipt, since it may hold a secret.
fn container(container: &core::Container) -> Container {
    let hook = container.lifecycle.clone().and_then(|l| l.pre_stop);
    let hook = hook.unwrap_or_default();
    let (kind, seconds) = match (hook.sleep, hook.exec) {
        (Some(sleep), _) => (Some("sleep"), sleep.seconds.try_into().ok()),
        (_, Some(exec)) => (Some("exec"), sleep_of(&exec.command.unwrap_or_default())),
        _ if hook.http_get.is_some() => (Some("httpGet"), None),
        _ if hook.tcp_socket.is_some() => (Some("tcpSocket"), None),
        _ => (None, Some(0)),
    };
    Container {
        name: container.name.clone(),
        image: container.image.clone().unwrap_or_default(),
        pre_stop: kind.map(str::to_owned),
        pre_stop_seconds: seconds,
    }
}

/// `sleep 5`, alone or as a shell's whole script.
fn sleep_of(command: &[String]) -> Option<u32> {
    let words = command.iter().flat_map(|part| part.split_whitespace());
    match words.collect_vec()[..] {
        [program, seconds] | [_, "-c", program, seconds] => {
            let sleeps = program.rsplit('/').next() == Some("sleep");
            let seconds = seconds.trim_end_matches('s').parse().ok();
            seconds.filter(|_| sleeps)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::cluster::fixtures::service;

    #[test]
    fn a_hook_has_a_length_only_if_it_just_sleeps() {
        for (hook, expected) in [
            (json!(null), Some(0)),
            (json!({"sleep": {"seconds": 4}}), Some(4)),
            (json!({"exec": {"command": ["/bin/sleep", "5"]}}), Some(5)),
            (
                json!({"exec": {"command": ["sh", "-c", "sleep 6s"]}}),
                Some(6),
            ),
            (
                json!({"exec": {"command": ["sh", "-c", "sleep 6; nginx -s quit"]}}),
                None,
            ),
            (json!({"exec": {"command": ["kill", "1"]}}), None),
            (json!({"httpGet": {"port": 80}}), None),
        ] {
            let given = from_value(json!({"name": "app", "lifecycle": {"preStop": hook}})).unwrap();
            assert_eq!(container(&given).pre_stop_seconds, expected, "{hook}");
        }
    }

    #[test]
    fn an_outage_is_foreseen() {
        for (replicas, limits, expected) in [
            (1, json!(["25%", "25%"]), false),
            (1, json!([0, "25%"]), true),
            (2, json!([0, "25%"]), false),
            (2, json!([1, "100%"]), true),
            (9, json!(null), true),
        ] {
            let mut workload = Workload::default();
            workload.spec.replicas = Some(replicas);
            let limits: Option<Limits> = from_value(limits).unwrap();
            assert_eq!(
                workload.may_lose_every_pod(limits.as_ref()),
                expected,
                "{limits:?}"
            );
        }
    }

    #[test]
    fn the_service_must_be_the_only_one_or_named() {
        let template = json!({"metadata": {"labels": {"app": "web"}}});
        let deployment = json!({"spec": {"selector": {}, "template": template}});
        let workload = Workload::from(from_value::<Deployment>(deployment).unwrap());
        let make = |name: &str| Service {
            name: name.into(),
            unserved: (name == "headless").then_some(""),
            selector: [("app".into(), name.replace("headless", "web")[..3].into())].into(),
            ..service()
        };
        for (all, named, expected) in [
            ("web headless api", None, "web"),
            (
                "web web2",
                None,
                "choose a Service with --service: web, web2",
            ),
            ("web web2", Some("web2"), "web2"),
            ("web api", Some("api"), "no Service api with"),
            ("headless", None, "no Service with a cluster IP"),
        ] {
            let all = all.split(' ').map(make).collect_vec();
            let seen = workload.service(&all, named).map_or_else(|e| e, |s| s.name);
            assert!(seen.starts_with(expected), "{seen}");
        }
    }

    #[test]
    fn of_several_ports_only_that_of_http_goes_without_saying() {
        for (ports, named, expected) in [
            (&[("", 8080, "TCP"), ("dns", 53, "UDP")][..], None, Ok(8080)),
            (
                &[("metrics", 9090, "TCP"), ("http", 81, "TCP")],
                None,
                Ok(81),
            ),
            (
                &[("a", 1, "TCP"), ("b", 2, "TCP")],
                None,
                Err("choose a port"),
            ),
            (&[("a", 1, "TCP"), ("b", 2, "TCP")], Some("2"), Ok(2)),
            (&[("dns", 53, "UDP")], None, Err("UDP is not supported")),
            (
                &[("dns", 53, "UDP"), ("dns-tcp", 53, "TCP")],
                Some("dns"),
                Err("UDP is not supported"),
            ),
            (
                &[("a", 1, "SCTP"), ("b", 2, "TCP")],
                Some("1"),
                Err("SCTP is not supported"),
            ),
            (&[("a", 1, "TCP")], Some("b"), Err("has no port b")),
        ] {
            let make = |&(name, number, protocol): &(&str, u16, &str)| Port {
                name: name.into(),
                protocol: protocol.into(),
                number,
                ..Port::default()
            };
            let ports = ports.iter().map(make).collect();
            let chosen = port(&Service { ports, ..service() }, named);
            match (chosen, expected) {
                (Err(error), Err(words)) => assert!(error.contains(words), "{error}"),
                (chosen, _) => assert_eq!(chosen.ok().map(|port| port.number), expected.ok()),
            }
        }
    }
}
