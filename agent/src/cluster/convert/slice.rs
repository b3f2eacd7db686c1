//! EndpointSlices.

use std::sync::Arc;

use sluice_engine::routing::{Change, Endpoint, Hint, Location, ObjectName, Slice, State, Update};
use sluice_proto::kubernetes::{self as wire, ObjectMeta};
use sluice_proto::netlink::Family;

use super::annotations::Annotations;
use super::{Remarks, Resource};
use crate::address::parse_ip;
use crate::config::Config;

impl Resource for Slice {
    type Wire = wire::EndpointSlice;

    const KIND: &str = "EndpointSlice";
    const API: &str = "/apis/discovery.k8s.io/v1";
    const PLURAL: &str = "endpointslices";
    const UPDATE: fn(Change<Self>) -> Update = Update::Slices;

    fn selector(_: &Config) -> Option<(&'static str, String)> {
        let headless = "!service.kubernetes.io/headless";
        Some(("labelSelector", headless.to_owned()))
    }

    fn metadata(wire: &mut Self::Wire) -> &mut ObjectMeta {
        &mut wire.metadata
    }

    fn convert(
        wire: &Self::Wire,
        config: &Config,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, String> {
        let service = wire.metadata.label("kubernetes.io/service-name");
        let Some(service) = service.filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let family = match &*wire.address_type {
            "IPv4" => Family::Ip,
            "IPv6" => Family::Ip6,
            _ => return Ok(None),
        };
        // A port without a number would mean "all ports", which no proxy can serve.
        let ports = wire.ports.iter().filter(|port| port.port != 0);
        let ports = ports.filter_map(|p| remarks.port(p.name.as_ref()?, &p.protocol, p.port));
        let mut ports: Box<[_]> = ports.collect();
        ports.sort_unstable();

        let metadata = &wire.metadata;
        let weight = Annotations { metadata, remarks }.weight();
        let mut endpoints: Vec<Endpoint> = Vec::with_capacity(wire.endpoints.len());
        let mut zones = Zones::default();
        for endpoint in &wire.endpoints {
            endpoints.extend(convert(
                endpoint, family, weight, config, &mut zones, remarks,
            ));
        }
        endpoints.sort_unstable();
        Ok(Some(Self {
            service: ObjectName::new(&wire.metadata.namespace, &String::from_utf8_lossy(service)),
            family,
            ports,
            endpoints: endpoints.into(),
        }))
    }
}

fn convert<'a>(
    endpoint: &'a wire::Endpoint,
    family: Family,
    weight: u16,
    config: &Config,
    zones: &mut Zones<'a>,
    remarks: &mut Remarks,
) -> Option<Endpoint> {
    let address = String::from_utf8_lossy(endpoint.addresses.first()?);
    let ip = parse_ip(&address).filter(|&ip| Family::of(ip) == family);
    let (conditions, hints) = (endpoint.conditions, &endpoint.hints);
    let node = config.node_name.as_bytes();
    Some(Endpoint {
        ip: remarks.check("the address", &address, ip, "of the slice's addressType")?,
        state: State::new(conditions.ready, conditions.serving, conditions.terminating),
        weight,
        location: match &*endpoint.node_name {
            b"" => Location::Unknown,
            name if name == node => Location::Here,
            _ => Location::Elsewhere,
        },
        node_hint: match &hints.for_nodes[..] {
            names if names.is_empty() || !config.node_hints => Hint::Absent,
            names if names.iter().any(|hint| hint.name == node) => Hint::Us,
            _ => Hint::Others,
        },
        zone_hints: (!hints.for_zones.is_empty()).then(|| zones.share(&hints.for_zones)),
    })
}

/// A slice's endpoints have few distinct lists of zones, so each is stored once.
#[derive(Default)]
struct Zones<'a>(Vec<(&'a [wire::Hint], Arc<Vec<String>>)>);

impl<'a> Zones<'a> {
    fn share(&mut self, hints: &'a [wire::Hint]) -> Arc<Vec<String>> {
        if let Some((_, names)) = self.0.iter().find(|(known, _)| *known == hints) {
            return names.clone();
        }
        let name = |hint: &wire::Hint| String::from_utf8_lossy(&hint.name).into_owned();
        let names = Arc::new(hints.iter().map(name).collect());
        self.0.push((hints, Arc::clone(&names)));
        names
    }
}
