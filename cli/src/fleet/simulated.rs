//! A cluster of 1,000 nodes and 5,000 Services, as its API and its agents would answer.

use std::net::{IpAddr, SocketAddr};

use sluice_proto::admin as api;

use crate::cluster::fixtures::{pods, service, slice};
use crate::cluster::inventory::{self, Objects};
use crate::cluster::pod::Pod;
use crate::cluster::service::Service;
use crate::cluster::slice::Slice;

pub const NODES: u16 = 1000;
pub const SERVICES: u16 = 5000;

pub fn node(number: u16) -> String {
    format!("n{number:03}")
}

pub fn id(service: u16) -> String {
    format!("shop/s{service:04}")
}

pub fn ip(network: u8, number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    [10, network, high, low].into()
}

/// Each Service has one pod. Those that are `unready` have no endpoint.
pub fn inventory(unready: impl Fn(u16) -> bool) -> Vec<Objects> {
    let (mut services, mut slices, mut all_pods) = (Vec::new(), Vec::new(), Vec::new());
    for number in 0..SERVICES {
        let name = format!("s{number:04}");
        let selector = [("app", &*name), ("team", "shop")];
        let selector = selector.map(|(key, value)| (key.to_owned(), value.to_owned()));
        let listed = if unready(number) { "1 unready" } else { "1" };
        let mut slice = Slice {
            service: name.clone(),
            ..slice(listed)
        };
        slice.endpoints[0].ip = ip(1, number);
        slices.push(slice);
        all_pods.push(Pod {
            labels: selector.clone().into(),
            ..pods(listed).remove(0)
        });
        services.push(Service {
            name,
            selector: selector.into(),
            cluster_ips: vec![ip(96, number)],
            ..service()
        });
    }
    inventory::sort(services, slices, &all_pods, Vec::new())
}

/// One node's traffic to a Service's one endpoint.
pub fn traffic_of(service: u16, counts: api::Counts) -> api::ServiceTraffic {
    let endpoint = api::EndpointTraffic {
        frontend: SocketAddr::new(ip(96, service), 80),
        protocol: "TCP".into(),
        address: SocketAddr::new(ip(1, service), 8080),
        counts: counts.clone(),
    };
    api::ServiceTraffic {
        service: id(service),
        endpoints: Vec::from_iter((counts.unanswered + counts.abandoned > 0).then_some(endpoint)),
        counts,
        ..api::ServiceTraffic::default()
    }
}

/// The most memory that `work` has held at one time, in MiB.
pub fn peak_memory(work: impl FnOnce()) -> u64 {
    allocation_counter::measure(work).bytes_max >> 20
}
