//! Short notations for the objects in tests. Pod `N` is `web-N`, with the address 10.1.0.`N`.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, from_value, json};
use sluice_proto::admin as api;

use super::inventory::Objects;
use super::pod::{Identity, Pod, Probe};
use super::service::{Port, Service};
use super::slice::{Conditions, Endpoint, PodRef, Slice};

pub fn address(number: &str) -> SocketAddr {
    SocketAddr::new(IpAddr::from([10, 1, 0, number.parse().unwrap()]), 8080)
}

pub fn port() -> api::Port {
    api::Port {
        port_name: "http".into(),
        protocol: "TCP".into(),
        family: "IPv4".into(),
    }
}

pub fn service() -> Service {
    Service {
        namespace: "shop".into(),
        name: "web".into(),
        selector: [("app".into(), "web".into())].into(),
        cluster_ips: vec![[10, 96, 0, 1].into()],
        ports: vec![Port {
            name: "http".into(),
            protocol: "TCP".into(),
            number: 80,
            ..Port::default()
        }],
        ..Service::default()
    }
}

/// Splits `1 this, 2` into numbers and the rest.
pub fn items(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let items = text.split(", ").filter(|item| !item.is_empty());
    items.map(|item| item.split_once(' ').unwrap_or((item, "")))
}

/// `1, 2 unready, 3 unready deleting`
pub fn pods(text: &str) -> Vec<Pod> {
    let pod = |(number, traits): (&str, &str)| Pod {
        id: Identity {
            name: format!("web-{number}"),
            uid: format!("uid-{number}"),
            node: Some("a".into()),
            addresses: vec![address(number).ip()],
        },
        namespace: "shop".into(),
        labels: service().selector,
        ready: !traits.contains("unready"),
        deleting: traits.contains("deleting"),
        ended: traits.contains("ended"),
        host_network: traits.contains("host"),
        running: true,
        ..Pod::default()
    };
    items(text).map(pod).collect()
}

/// `1, 2 unready, 3 draining, 4 stopped`
pub fn slice(text: &str) -> Slice {
    let endpoint = |(number, state): (&str, &str)| Endpoint {
        ip: address(number).ip(),
        conditions: Conditions {
            ready: state.is_empty(),
            serving: matches!(state, "" | "draining"),
            terminating: matches!(state, "draining" | "stopped"),
        },
        pod: Some(PodRef {
            name: format!("web-{number}"),
            uid: format!("uid-{number}"),
        }),
        node: Some("a".into()),
        has_zero_weight: false,
    };
    Slice {
        namespace: "shop".into(),
        name: "web-abc".into(),
        version: "1".into(),
        service: "web".into(),
        manager: Some("endpointslice-controller.k8s.io".into()),
        ports: vec![(port(), 8080)],
        endpoints: items(text).map(endpoint).collect(),
    }
}

/// The Service with a [`slice`] and [`pods`].
pub fn objects(listed: &str, present: &str) -> Objects {
    Objects {
        service: service(),
        slices: vec![slice(listed)],
        pods: pods(present),
        failed_probes: Vec::new(),
    }
}

/// With Kubernetes' defaults.
pub fn probe() -> Probe {
    Probe {
        container: "app".into(),
        period_seconds: 10,
        timeout_seconds: 1,
        failure_threshold: 3,
    }
}

/// An agent's view: `1 Ready, 2 NotReady`
pub fn endpoints(text: &str) -> Vec<api::Endpoint> {
    let endpoint = |(number, reason): (&str, &str)| -> Value {
        json!({"address": address(number), "pools": {"Cluster": reason}})
    };
    from_value(items(text).map(endpoint).collect()).unwrap()
}

/// Pod `number` has refused a probe.
pub fn suspension(number: &str, millis: i64) -> api::Suspension {
    api::Suspension {
        service: "shop/web".into(),
        port: port(),
        address: address(number),
        evidence: api::Evidence::Refused,
        since: crate::clock::at(millis),
        until: None,
        observed: false,
    }
}
