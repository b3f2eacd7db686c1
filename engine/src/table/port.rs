//! The elements of one port of a Service.
//!
//! A pool of n endpoints fills the slots 0 to n - 1 of each frontend that uses
//! it. A new endpoint is appended, and the last one moves into a hole.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use sluice_proto::nftables::{Concat, Element, Value, Verdict};

use super::diff::{Diff, Edit, Scope};
use super::sets::{Lane, SetId, frontend_key, slot_element};
use super::slots::Slots;
use super::{Found, Pool};
use crate::routing::{Exposure, Failover, Frontend, Membership, Policy, PortId, Route, Target};

/// A frontend drawing from a pool, in one lane.
#[derive(Clone, Copy)]
struct Use {
    frontend: Frontend,
    lane: Lane,
    pool: Policy,
}

/// What a lane's size classes and `elsewhere` depend on.
type Classes = [Option<u32>; Policy::ALL.len()];

#[derive(Debug)]
pub struct Port {
    route: Arc<Route>,
    /// By policy, in the order of the slots. Both are kept, because a route can change.
    pools: [Slots; Policy::ALL.len()],
}

impl Port {
    /// The port under another route, or a new one without endpoints.
    pub fn rerouted(port: Option<Self>, route: Arc<Route>) -> Self {
        let pools = port.map(|port| port.pools).unwrap_or_default();
        Self { route, pools }
    }

    pub fn adopt(route: Arc<Route>, endpoints: &[(Target, Membership)], found: &Found) -> Self {
        let pools = Policy::ALL.map(|pool| {
            let uses = uses(&route).filter(|user| user.pool == pool);
            let slots = uses.map(|user| found.slots(user.frontend, user.lane));
            let slots = slots.max_by_key(|slots| slots.len()).unwrap_or_default();
            let members = endpoints
                .iter()
                .filter(|(_, membership)| membership.is_in(pool));
            Slots::arrange(members.map(|&(target, _)| target).collect(), slots)
        });
        Self { route, pools }
    }

    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.route.frontends.iter().map(|&(frontend, _)| frontend)
    }

    /// The Service's other ports have it too.
    pub fn cluster_ip(&self) -> Option<IpAddr> {
        let mut frontends = self.route.frontends.iter();
        let (frontend, _) = frontends.find(|(_, exposure)| *exposure == Exposure::ClusterIp)?;
        Some(frontend.ip)
    }

    /// The pools that need the objects of affinity, and their timeout.
    pub fn pools(&self, id: &PortId) -> impl Iterator<Item = (Pool, Duration)> {
        let pools = Policy::ALL.into_iter();
        pools.filter_map(|policy| self.pinned(id, policy).zip(self.route.affinity))
    }

    fn pinned(&self, id: &PortId, pool: Policy) -> Option<Pool> {
        let used = || self.route.pools().contains(&pool);
        (self.route.affinity.is_some() && used()).then(|| Pool::new(id, pool))
    }

    pub fn exceeded_limit(&self) -> Option<u32> {
        let full = |u: &Use| self.targets(u.pool).len() > u.lane.capacity() as usize;
        uses(&self.route)
            .find(full)
            .map(|user| user.lane.capacity())
    }

    /// Records every element that is this port's alone.
    pub fn elements(&self, id: &PortId, edit: Edit, diff: &mut Diff) {
        for &(frontend, exposure) in &self.route.frontends {
            self.properties(frontend, exposure, edit, diff);
        }
        self.sizes(self.classes(), edit, diff);
        for policy in Policy::ALL {
            let targets = self.targets(policy);
            for index in 0..targets.len() {
                self.slot(policy, index, edit, diff);
            }
            if let Some(pool) = self.pinned(id, policy) {
                self.jumps(policy, &pool, edit, diff);
                for &target in targets {
                    diff.member(edit, &pool, target);
                }
            }
        }
    }

    /// Moves endpoints into and out of the pools, at a cost that ignores the others.
    pub fn update(&mut self, id: &PortId, endpoints: &[(Target, Membership)], diff: &mut Diff) {
        let classes = self.classes();
        for policy in Policy::ALL {
            let pool = self.pinned(id, policy);
            // Newcomers go first, so that they are what fills the holes.
            for edit in [Edit::Add, Edit::Delete] {
                for &(target, membership) in endpoints {
                    let moved = match (edit, membership.is_in(policy)) {
                        (Edit::Add, true) => self.append(policy, target, diff),
                        (Edit::Delete, false) => self.remove(policy, target, diff),
                        _ => false,
                    };
                    if moved && let Some(pool) = &pool {
                        diff.member(edit, pool, target);
                    }
                }
            }
        }
        if classes != self.classes() {
            self.sizes(classes, Edit::Delete, diff);
            self.sizes(self.classes(), Edit::Add, diff);
        }
    }

    fn append(&mut self, pool: Policy, target: Target, diff: &mut Diff) -> bool {
        let slots = &mut self.pools[pool as usize];
        let (index, new) = (slots.targets().len(), slots.position(target).is_none());
        if new {
            slots.push(target);
            self.slot(pool, index, Edit::Add, diff);
        }
        new
    }

    fn remove(&mut self, pool: Policy, target: Target, diff: &mut Diff) -> bool {
        let Some(hole) = self.pools[pool as usize].position(target) else {
            return false;
        };
        let last = self.targets(pool).len() - 1;
        self.slot(pool, last, Edit::Delete, diff);
        if hole != last {
            self.slot(pool, hole, Edit::Delete, diff);
        }
        self.pools[pool as usize].swap_remove(hole);
        self.slot(pool, hole, Edit::Add, diff);
        true
    }

    fn slot(&self, pool: Policy, index: usize, edit: Edit, diff: &mut Diff) {
        let target = self.targets(pool).get(index);
        let (Some(&target), Ok(index)) = (target, u32::try_from(index)) else {
            return;
        };
        for user in uses(&self.route).filter(|u| u.pool == pool && index < u.lane.capacity()) {
            let element = slot_element(user.frontend, index, target);
            let scope = Scope::Frontend(user.frontend);
            diff.element(edit, scope, SetId::Slots(user.lane), element);
        }
    }

    fn targets(&self, pool: Policy) -> &[Target] {
        self.pools[pool as usize].targets()
    }

    fn classes(&self) -> Classes {
        Policy::ALL.map(|pool| Lane::Main.class(self.targets(pool).len()))
    }

    fn sizes(&self, classes: Classes, edit: Edit, diff: &mut Diff) {
        let anywhere = classes[Policy::Cluster as usize].is_some();
        for user in uses(&self.route) {
            let set = match classes[user.pool as usize] {
                Some(class) => SetId::Upto(user.lane, class.min(user.lane.capacity())),
                None if anywhere => SetId::Elsewhere,
                None => continue,
            };
            list(user.frontend, set, edit, diff);
        }
    }

    fn properties(&self, frontend: Frontend, exposure: Exposure, edit: Edit, diff: &mut Diff) {
        let external = exposure != Exposure::ClusterIp;
        let local = self.route.external_policy == Policy::Local;
        let guard = self.route.guard(exposure);
        for (set, holds) in [
            (SetId::Frontends, true),
            (SetId::External, external),
            (SetId::LocalOnly, external && local),
            (SetId::Guarded, guard.is_some()),
            (SetId::Watched, self.route.failover != Failover::Disabled),
            (SetId::Failover, self.route.failover == Failover::Enabled),
        ] {
            if holds {
                list(frontend, set, edit, diff);
            }
        }
        for range in guard.unwrap_or_default() {
            let key = |ip| Concat::default().ip(frontend.ip).port(frontend.port).ip(ip);
            let element = Element::interval(key(range.network()), key(range.broadcast()));
            let set = SetId::Allowed(frontend.protocol);
            diff.element(edit, Scope::Frontend(frontend), set, element);
        }
    }

    fn jumps(&self, policy: Policy, pool: &Pool, edit: Edit, diff: &mut Diff) {
        for user in uses(&self.route).filter(|user| user.pool == policy) {
            for (set, chain) in [
                (SetId::Pinned(user.lane), pool.pinned()),
                (SetId::Pinning(user.lane), pool.pinning()),
            ] {
                let jump = Value::Verdict(Box::new(Verdict::Jump(chain)));
                let element = Element::mapping(frontend_key(user.frontend), jump);
                diff.element(edit, Scope::Frontend(user.frontend), set, element);
            }
        }
    }
}

fn list(frontend: Frontend, set: SetId, edit: Edit, diff: &mut Diff) {
    let element = Element::new(frontend_key(frontend));
    diff.element(edit, Scope::Frontend(frontend), set, element);
}

fn uses(route: &Route) -> impl Iterator<Item = Use> {
    route.frontends.iter().flat_map(|&(frontend, exposure)| {
        let (main, outside) = route.pools_of(exposure);
        let local = outside.map(|pool| (Lane::Local, pool));
        let lanes = [(Lane::Main, main)].into_iter().chain(local);
        lanes.map(move |(lane, pool)| Use {
            frontend,
            lane,
            pool,
        })
    })
}
