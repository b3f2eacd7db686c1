//! What a `healthCheckNodePort` reports.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;
use sluice_proto::netlink::Family;

use super::claims::Claimant;
use super::{Exposure, ObjectName, Routing};

/// In one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    /// Distinct IPs of local ready endpoints. Draining ones do not count:
    /// the failing check is what moves the load balancer's traffic away.
    pub local_endpoints: usize,
}

impl Routing {
    /// Only the endpoints that pass `is_written` count.
    pub fn health_check(
        &self,
        name: &ObjectName,
        family: Family,
        is_written: impl Fn(IpAddr) -> bool,
    ) -> Option<HealthCheck> {
        let service = self.services.get(name)?;
        let port = service.health_check_port?;
        let claimants = Claimant::all(name, service, &self.addresses);
        let claimants = Vec::from_iter(claimants.filter(|c| c.id.family == family));
        claimants.first()?;
        let ways = match self.is_behind(Some(name)) {
            true => self.reached_so_far(&claimants),
            false => BTreeMap::new(),
        };
        let counts = |ip: &IpAddr| is_written(*ip) && ways.values().all(|way| way.contains(ip));
        let endpoints = claimants.iter().filter_map(|c| self.ports.endpoints(&c.id));
        let ips = endpoints.flat_map(|endpoints| endpoints.local_ready_ips());
        Some(HealthCheck {
            port,
            local_endpoints: ips.filter(counts).unique().count(),
        })
    }

    /// For each way that a load balancer's traffic can come, the local endpoints that it
    /// reaches by the ports as they have been published.
    fn reached_so_far(&self, claimants: &[Claimant<'_>]) -> BTreeMap<Exposure, HashSet<IpAddr>> {
        let mut ways = BTreeMap::<_, HashSet<_>>::new();
        for claimant in claimants {
            let wanted = self.claims.route(claimant, &self.reserved);
            let published = self.ports.route(&claimant.id);
            let published = published.filter(|it| it.external_policy == wanted.external_policy);
            for exposure in [Exposure::LoadBalancer, Exposure::NodePort] {
                let frontends = wanted.frontends.iter();
                let mut frontends = frontends.filter(|(_, its)| *its == exposure).peekable();
                if frontends.peek().is_none() {
                    continue;
                }
                let way = ways.entry(exposure).or_default();
                if published.is_some_and(|route| frontends.any(|it| route.frontends.contains(it))) {
                    let endpoints = self.ports.endpoints(&claimant.id).into_iter();
                    way.extend(endpoints.flat_map(|endpoints| endpoints.local_ready_ips()));
                }
            }
        }
        ways
    }
}
