//! Services whose writes the kernel rejects, and the writes that it still lacks.
//!
//! The kernel has the planned table, less what is held here. So trying a Service again
//! costs as much as that Service, whatever the size of the table.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use sluice_proto::netlink::Family;

use super::audit::Expected;
use super::triage::Blame;
use crate::kernel::Rejection;
use crate::problems::{Board, ProblemKind, Problems};
use crate::routing::{Exposure, ObjectName, Policy, Routing};
use crate::table::{Backlog, Scope, Unit, Unwritten};

pub struct SetAside {
    services: HashMap<ObjectName, Rejection>,
    /// In the order in which they can be written.
    held: BTreeMap<(Family, Scope), Backlog>,
    /// The kernel may have pools that nothing but held elements refer to.
    keeps_unused_pools: bool,
    problems: Problems<ObjectName>,
}

impl SetAside {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            services: HashMap::new(),
            held: BTreeMap::new(),
            keeps_unused_pools: false,
            problems: Problems::new(board, ProblemKind::SetAside),
        }
    }

    pub fn services(&self) -> impl Iterator<Item = &ObjectName> {
        self.services.keys()
    }

    pub fn has(&self, service: &ObjectName) -> bool {
        self.services.contains_key(service)
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty()
    }

    pub fn add(&mut self, service: ObjectName, rejection: Rejection) {
        if !self.has(&service) {
            let message = format!("Service {service} keeps its old routing for now: {rejection}");
            self.problems.set(&service, [message]);
            self.services.insert(service, rejection);
        }
    }

    /// Returns the unit if it can be written, and holds it if not.
    pub fn hold_or_return(&mut self, unit: Unit, routing: &Routing) -> Option<Unit> {
        let key = (unit.family, unit.scope.clone());
        // A later write builds on the held ones, even if the frontend has changed hands.
        if !self.held.contains_key(&key) && !is_blocked(&self.services, &unit.scope, routing) {
            return Some(unit);
        }
        self.keeps_unused_pools |= unit.deletes_pool();
        self.held.entry(key).or_default().add(unit);
        None
    }

    /// Takes out the writes that no longer belong to a Service that is set aside.
    pub fn release(&mut self, routing: &Routing) -> Vec<Unit> {
        let services = &self.services;
        let is_free =
            |(_, scope): &(Family, Scope), _: &mut Backlog| !is_blocked(services, scope, routing);
        let freed = self.held.extract_if(.., is_free);
        freed
            .filter_map(|((family, scope), backlog)| backlog.into_unit(family, scope))
            .collect()
    }

    /// Gives every Service another chance. Its problem lasts until [`Self::end_problems`].
    pub fn unblock(&mut self) {
        self.services.clear();
    }

    /// Drops what is held, because the table is about to be read back.
    pub fn forget(&mut self) {
        self.services.clear();
        self.held.clear();
    }

    pub fn end_problems(&mut self) {
        self.problems
            .retain(|name| self.services.contains_key(name));
    }

    /// A repair spares unused pools while old routing may still jump to them.
    pub fn set_keeps_unused_pools(&mut self, keeps: bool) {
        self.keeps_unused_pools = keeps;
    }

    /// Whether unused pools were kept, and can go now.
    pub fn has_left_pools(&self) -> bool {
        self.keeps_unused_pools && self.is_empty()
    }

    /// Reading the table back cannot help with an error that it has not helped with before.
    pub fn blame(&self) -> Blame {
        if self.services.values().any(Rejection::suggests_drift) {
            Blame::Service
        } else {
            Blame::Drift
        }
    }

    /// What an audit need not report.
    pub fn expected(&self) -> Expected {
        Expected {
            scopes: self.held.keys().map(|(_, scope)| scope.clone()).collect(),
            unused_pools: self.keeps_unused_pools,
        }
    }

    /// Tells whether the kernel sends a load balancer's traffic to a local endpoint.
    ///
    /// That traffic comes by the load balancer's IPs or by NodePorts, so both ways must work.
    /// One port is enough for each: a port that cannot be added must not cost the others.
    pub fn is_written(
        &self,
        service: &ObjectName,
        family: Family,
        routing: &Routing,
    ) -> impl Fn(IpAddr) -> bool {
        let mut ways = BTreeMap::<Exposure, Vec<Unwritten>>::new();
        for (id, route) in routing
            .routes_of(service)
            .filter(|(id, _)| id.family == family)
        {
            for &(frontend, exposure) in &route.frontends {
                if let Exposure::LoadBalancer | Exposure::NodePort = exposure {
                    let held = self.held.get(&(family, Scope::Frontend(frontend)));
                    let unwritten = held.map(|backlog| {
                        let shares = routing.shares(&id);
                        backlog.unwritten(family, shares.as_ref().map(|it| it.of(Policy::Local)))
                    });
                    ways.entry(exposure)
                        .or_default()
                        .push(unwritten.unwrap_or_default());
                }
            }
        }
        // Nothing is held for a port that has not had its step, although it may lack the endpoint.
        let is_unknown = self.has(service) && routing.is_behind(Some(service));
        move |ip| {
            let has_ip = |way: &Vec<Unwritten>| way.iter().any(|frontend| !frontend.has(ip));
            !is_unknown && ways.values().all(has_ip)
        }
    }
}

/// The Service that answers for a scope.
pub fn owner<'a>(scope: &'a Scope, routing: &'a Routing) -> Option<&'a ObjectName> {
    match scope {
        Scope::Pool(pool) => Some(pool.service()),
        Scope::Frontend(frontend) => routing.owner(*frontend).map(|port| &port.service),
        Scope::Table | Scope::ClusterIp(_) => None,
    }
}

fn is_blocked(services: &HashMap<ObjectName, Rejection>, scope: &Scope, routing: &Routing) -> bool {
    !services.is_empty() && owner(scope, routing).is_some_and(|name| services.contains_key(name))
}
