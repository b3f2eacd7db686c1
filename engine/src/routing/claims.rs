//! Which port gets a frontend, when several ask for it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use itertools::{EitherOrBoth, Itertools};
use sluice_proto::admin::Omission;
use sluice_proto::netlink::{Family, Protocol};

use super::host::{Addresses, of_family};
use super::reserved::{Reserved, is_special};
use super::{
    Exposure, Failover, Frontend, ObjectName, Policy, PortId, Route, Service, ServicePort,
};

/// The least claim wins. Nothing in it depends on the node, or on the order of events.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    external: bool,
    created: i64,
    port: PortId,
}

/// A port of a Service in one family, with what its frontends follow from.
pub struct Claimant<'a> {
    pub id: PortId,
    service: &'a Service,
    port: &'a ServicePort,
    addresses: &'a Addresses,
}

impl<'a> Claimant<'a> {
    /// A Service is served in the families in which it has a cluster IP, and in no other.
    pub fn all(
        name: &'a ObjectName,
        service: &'a Service,
        addresses: &'a [Addresses],
    ) -> impl Iterator<Item = Self> {
        let served = addresses.iter().filter(|addresses| {
            let mut families = service.cluster_ips.iter().map(|&ip| Family::of(ip));
            families.any(|family| family == addresses.family)
        });
        served.flat_map(move |addresses| {
            service.ports.iter().map(move |port| Self {
                id: PortId {
                    service: name.clone(),
                    family: addresses.family,
                    name: port.name.clone(),
                },
                service,
                port,
                addresses,
            })
        })
    }

    pub fn find(id: &'a PortId, service: &'a Service, addresses: &'a [Addresses]) -> Option<Self> {
        let mut ports = service.ports.iter();
        let port = ports.find(|port| port.name == id.name)?;
        let mut families = service.cluster_ips.iter().map(|&ip| Family::of(ip));
        let family = families.find(|family| *family == id.family)?;
        Some(Self {
            id: id.clone(),
            service,
            port,
            addresses: addresses.iter().find(|of| of.family == family)?,
        })
    }

    /// Whether the node's addresses have a say in its route.
    pub fn depends_on_host(&self) -> bool {
        let Self { service, port, .. } = self;
        port.node_port.is_some()
            || !service.external_ips.is_empty()
            || !service.load_balancer_ips.is_empty()
    }

    fn of_family(&self, ips: &'a [IpAddr]) -> impl Iterator<Item = IpAddr> + use<'a> {
        let family = self.id.family;
        ips.iter()
            .copied()
            .filter(move |&ip| Family::of(ip) == family)
    }

    /// The frontends that the port asks for, each once.
    fn frontends(&self) -> Vec<(Frontend, Exposure)> {
        let Self { service, port, .. } = self;
        let (protocol, number) = (port.name.protocol, Some(port.port));
        let mut frontends = Vec::new();
        for (exposure, ips, port) in [
            (Exposure::ClusterIp, &*service.cluster_ips, number),
            (Exposure::LoadBalancer, &service.load_balancer_ips, number),
            (Exposure::ExternalIp, &service.external_ips, number),
            (
                Exposure::NodePort,
                &self.addresses.node_ports,
                port.node_port,
            ),
            (Exposure::NodePort, self.localhost(), port.node_port),
            (Exposure::NodePort, self.for_relay(), port.node_port),
        ] {
            let Some(port) = port else { continue };
            let frontend = |ip| (Frontend { ip, protocol, port }, exposure);
            frontends.extend(self.of_family(ips).map(frontend));
        }
        frontends.sort();
        frontends.dedup_by_key(|(frontend, _)| *frontend);
        frontends
    }

    /// The relay carries only TCP.
    fn localhost(&self) -> &'a [IpAddr] {
        match self.port.name.protocol {
            Protocol::Tcp => &self.addresses.localhost,
            Protocol::Udp | Protocol::Sctp => &[],
        }
    }

    /// The relay needs a frontend with the Cluster pool. If NodePorts answer only on localhost and
    /// the cluster IP has the Local pool, that is the NodePort's number on the cluster IP.
    fn for_relay(&self) -> &'a [IpAddr] {
        let is_alone = self.addresses.node_ports.is_empty() && !self.localhost().is_empty();
        match self.service.internal_policy {
            Policy::Local if is_alone => &self.service.cluster_ips,
            _ => &[],
        }
    }

    /// Why the port may not have a frontend, whoever else asks for it.
    fn omission(
        &self,
        frontend: Frontend,
        exposure: Exposure,
        reserved: &Reserved,
    ) -> Option<Omission> {
        match exposure {
            Exposure::ClusterIp => None,
            Exposure::LoadBalancer | Exposure::ExternalIp if is_special(frontend.ip) => {
                Some(Omission::SpecialAddress)
            }
            // A listener on loopback would keep the port's owner from binding its wildcard address.
            Exposure::NodePort if frontend.ip.is_loopback() => {
                let mut ips = self.localhost().iter().chain(&self.addresses.node_ports);
                ips.find_map(|&ip| reserved.reason(Frontend { ip, ..frontend }, self.addresses))
            }
            _ => reserved.reason(frontend, self.addresses),
        }
    }

    /// The port's NodePort on the wildcard address, if there is no address to serve it on.
    fn unserved_node_port(&self) -> Option<Frontend> {
        let port = self.port.node_port?;
        let ip = match self.id.family {
            Family::Ip => Ipv4Addr::UNSPECIFIED.into(),
            Family::Ip6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        let protocol = self.port.name.protocol;
        let is_unserved = self.addresses.node_ports.is_empty() && self.localhost().is_empty();
        is_unserved.then_some(Frontend { ip, protocol, port })
    }

    fn source_ranges(&self) -> Option<Vec<IpNet>> {
        let ranges = self.service.source_ranges.as_deref()?;
        let mut ranges: Vec<_> = of_family(ranges, self.id.family).collect();
        if ranges.iter().any(|range| range.prefix_len() == 0) {
            return None;
        }
        // A node that holds the load balancer's IP uses it as its source address.
        if let Some(node_ip) = self.addresses.node_ip
            && ranges.iter().any(|range| range.contains(&node_ip))
        {
            let own = self.of_family(&self.service.load_balancer_ips);
            ranges.extend(own.map(IpNet::from));
        }
        // The kernel refuses intervals that overlap.
        Some(IpNet::aggregate(&ranges))
    }
}

#[derive(Debug, Default)]
pub struct Claims {
    /// The claims on each frontend, sorted.
    staked: HashMap<Frontend, Vec<Claim>>,
    /// The last winners of frontends that nobody claims. Their published routes may still have them.
    released: HashMap<Frontend, PortId>,
}

impl Claims {
    /// Returns the ports whose routes this may change.
    pub fn stake(&mut self, claimant: &Claimant<'_>) -> Vec<PortId> {
        let mut affected = vec![claimant.id.clone()];
        for (frontend, exposure) in claimant.frontends() {
            self.stake_one(claimant, frontend, exposure, &mut affected);
        }
        affected
    }

    /// Returns the ports whose routes this may change.
    pub fn withdraw(&mut self, claimant: &Claimant<'_>) -> Vec<PortId> {
        let mut affected = vec![claimant.id.clone()];
        for (frontend, _) in claimant.frontends() {
            self.withdraw_one(claimant, frontend, &mut affected);
        }
        affected
    }

    /// The same for one port under other addresses. It touches only the claims that differ.
    pub fn restake(&mut self, before: &Claimant<'_>, now: &Claimant<'_>) -> Vec<PortId> {
        let mut affected = vec![now.id.clone()];
        let old = before.frontends().into_iter();
        for pair in old.merge_join_by(now.frontends(), |a, b| a.0.cmp(&b.0)) {
            match pair {
                EitherOrBoth::Both(..) => {}
                EitherOrBoth::Left((gone, _)) => self.withdraw_one(before, gone, &mut affected),
                EitherOrBoth::Right((new, how)) => self.stake_one(now, new, how, &mut affected),
            }
        }
        affected
    }

    fn stake_one(
        &mut self,
        claimant: &Claimant<'_>,
        frontend: Frontend,
        exposure: Exposure,
        affected: &mut Vec<PortId>,
    ) {
        let claim = Claim {
            external: exposure != Exposure::ClusterIp,
            created: claimant.service.created,
            port: claimant.id.clone(),
        };
        affected.extend(self.released.remove(&frontend));
        let claims = self.staked.entry(frontend).or_default();
        let place = claims.partition_point(|other| *other < claim);
        if place == 0 {
            affected.extend(claims.first().map(|loser| loser.port.clone()));
        }
        claims.reserve_exact(1);
        claims.insert(place, claim);
    }

    fn withdraw_one(
        &mut self,
        claimant: &Claimant<'_>,
        frontend: Frontend,
        affected: &mut Vec<PortId>,
    ) {
        let mut claims = self.staked.remove(&frontend).unwrap_or_default();
        let won = claims.first().is_some_and(|c| c.port == claimant.id);
        claims.retain(|claim| claim.port != claimant.id);
        if won {
            affected.extend(claims.first().map(|winner| winner.port.clone()));
        }
        if claims.is_empty() {
            self.released.insert(frontend, claimant.id.clone());
        } else {
            self.staked.insert(frontend, claims);
        }
    }

    pub fn released_by(&self, frontend: Frontend) -> Option<&PortId> {
        self.released.get(&frontend)
    }

    /// For when every route has been published.
    pub fn forget_released(&mut self) {
        if self.released.capacity() > 0 {
            self.released = HashMap::new();
        }
    }

    pub fn winner(&self, frontend: Frontend) -> Option<&PortId> {
        Some(&self.staked.get(&frontend)?.first()?.port)
    }

    /// The ports that ask for any of the frontends.
    pub fn claimants(&self, frontends: &[Frontend]) -> Vec<PortId> {
        let claims = frontends
            .iter()
            .filter_map(|frontend| self.staked.get(frontend));
        claims.flatten().map(|claim| claim.port.clone()).collect()
    }

    pub fn route(&self, claimant: &Claimant<'_>, reserved: &Reserved) -> Route {
        let mut frontends = Vec::new();
        let mut localhost = Vec::new();
        let mut conflicts = Vec::new();
        let mut omitted = Vec::new();
        for (frontend, exposure) in claimant.frontends() {
            let rival = self.winner(frontend).filter(|port| **port != claimant.id);
            if let Some(omission) = claimant.omission(frontend, exposure, reserved) {
                omitted.push((frontend, omission));
            } else if rival.is_some() {
                conflicts.push(frontend);
            } else if exposure == Exposure::NodePort && frontend.ip.is_loopback() {
                localhost.push(frontend);
            } else {
                frontends.push((frontend, exposure));
            }
        }
        if let Some(frontend) = claimant.unserved_node_port() {
            omitted.push((frontend, Omission::NoNodePortAddress));
        }
        frontends.shrink_to_fit();
        Route {
            frontends,
            localhost: localhost.into(),
            conflicts,
            omitted: omitted.into(),
            internal_policy: claimant.service.internal_policy,
            external_policy: claimant.service.external_policy,
            affinity: claimant.service.affinity,
            health_check_port: claimant.service.health_check_port,
            failover: match claimant.id.name.protocol {
                Protocol::Tcp | Protocol::Udp => claimant.service.failover,
                // Its endpoints cannot be probed without an association.
                Protocol::Sctp => Failover::Disabled,
            },
            balance: claimant.service.balance,
            source_ranges: claimant.source_ranges(),
        }
    }
}
