//! The elements of one port of a Service.
//!
//! A pool of n endpoints fills the slots 0 to n - 1 of each frontend that uses
//! it. A new endpoint is appended, and the last one moves into a hole. A pool
//! that is weighted or hashed has more slots, which each change derives anew.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use sluice_proto::nftables::{Concat, Element, Value, Verdict};

use super::diff::{Diff, Edit, Scope};
use super::sets::{Lane, SetId, frontend_key, slot_element};
use super::slots::Slots;
use super::uneven::Uneven;
use super::{Found, Pool};
use crate::routing::{
    Exposure, Failover, Frontend, Hash, Membership, Policy, PortChange, PortId, Route, Shares,
    Target,
};

/// A frontend drawing from a pool, in one lane.
#[derive(Clone, Copy)]
struct Use {
    frontend: Frontend,
    lane: Lane,
    pool: Policy,
}

/// The size class of each pool, and its hash. They decide which sets list a frontend.
type Classes = [Option<(u32, Option<Hash>)>; Policy::ALL.len()];

/// A slot's index, and the endpoint that comes or goes there.
type SlotEdit = (Edit, usize, Target);

#[derive(Debug)]
pub struct Port {
    route: Arc<Route>,
    /// By policy, in the order of the slots. Both are kept, because a route can change.
    pools: [Slots; Policy::ALL.len()],
    /// By policy, the slots that the table has in place of those.
    uneven: [Option<Box<Uneven>>; Policy::ALL.len()],
}

impl Port {
    /// The port under another route, or a new one without endpoints.
    pub fn rerouted(port: Option<Self>, route: Arc<Route>) -> Self {
        let (pools, uneven) = port.map(|it| (it.pools, it.uneven)).unwrap_or_default();
        Self {
            route,
            pools,
            uneven,
        }
    }

    pub fn adopt(
        route: Arc<Route>,
        endpoints: &[(Target, Membership)],
        shares: Option<&Shares>,
        found: &Found,
    ) -> Self {
        let present = |pool| {
            let uses = uses(&route).filter(|user| user.pool == pool);
            let slots = uses.map(|user| found.slots(user.frontend, user.lane));
            slots.max_by_key(|slots| slots.len()).unwrap_or_default()
        };
        let pools = Policy::ALL.map(|pool| {
            let members = endpoints
                .iter()
                .filter(|(_, membership)| membership.is_in(pool));
            Slots::arrange(members.map(|&(target, _)| target).collect(), present(pool))
        });
        let uneven = Policy::ALL
            .map(|pool| Uneven::new(shares?.of(pool), present(pool).iter().copied()).map(Box::new));
        Self {
            route,
            pools,
            uneven,
        }
    }

    /// The port with just one of its frontends.
    pub fn only(&self, frontend: Frontend) -> Self {
        let mut frontends = self.route.frontends.clone();
        frontends.retain(|(own, _)| *own == frontend);
        Self {
            route: Arc::new(self.route.with_only(frontends)),
            pools: self.pools.clone(),
            uneven: self.uneven.clone(),
        }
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
            for (index, &target) in self.targets(policy).iter().enumerate() {
                self.slot(policy, (edit, index, target), diff);
            }
            if let Some(pool) = self.pinned(id, policy) {
                self.jumps(policy, &pool, edit, diff);
                for &target in self.pools[policy as usize].targets() {
                    diff.member(edit, &pool, target);
                }
            }
        }
    }

    /// Whether a pool that is weighted or hashed will have fewer slots.
    pub fn sheds_slots(&self, change: &PortChange) -> bool {
        let planned = |pool| {
            change
                .shares
                .as_ref()
                .map_or(0, |it| it.of(pool).slot_count())
        };
        Policy::ALL.into_iter().any(|pool| {
            let uneven = self.uneven[pool as usize].as_ref();
            uneven.is_some_and(|uneven| uneven.slots.len() > planned(pool))
        })
    }

    pub fn update(&mut self, change: &PortChange, diff: &mut Diff) {
        let classes = self.classes();
        for policy in Policy::ALL {
            let present = (0..).zip(self.targets(policy).iter().copied());
            let shares = change.shares.as_ref();
            let uneven = shares.and_then(|shares| Uneven::new(shares.of(policy), present));
            let edits = if uneven.is_none() && self.uneven[policy as usize].is_none() {
                self.move_members(change, policy, diff)
            } else {
                let before = self.targets(policy).to_vec();
                self.move_members(change, policy, diff);
                self.uneven[policy as usize] = uneven.map(Box::new);
                differences(&before, self.targets(policy))
            };
            for edit in edits {
                self.slot(policy, edit, diff);
            }
        }
        if classes != self.classes() {
            self.sizes(classes, Edit::Delete, diff);
            self.sizes(self.classes(), Edit::Add, diff);
        }
    }

    /// Moves endpoints into and out of a pool, at a cost that ignores the others.
    /// Returns the edits that this makes to the slots of an even draw, in order.
    fn move_members(
        &mut self,
        change: &PortChange,
        policy: Policy,
        diff: &mut Diff,
    ) -> Vec<SlotEdit> {
        let pool = self.pinned(&change.port, policy);
        let slots = &mut self.pools[policy as usize];
        let mut edits = Vec::new();
        // Newcomers go first, so that they are what fills the holes.
        for edit in [Edit::Add, Edit::Delete] {
            for &(target, membership) in &change.endpoints {
                let moved = match (edit, membership.is_in(policy)) {
                    (Edit::Add, true) => append(slots, target, &mut edits),
                    (Edit::Delete, false) => remove(slots, target, &mut edits),
                    _ => false,
                };
                if moved && let Some(pool) = &pool {
                    diff.member(edit, pool, target);
                }
            }
        }
        edits
    }

    fn slot(&self, pool: Policy, (edit, index, target): SlotEdit, diff: &mut Diff) {
        let Ok(index) = u32::try_from(index) else {
            return;
        };
        for user in uses(&self.route).filter(|u| u.pool == pool && index < u.lane.capacity()) {
            let element = slot_element(user.frontend, index, target);
            let scope = Scope::Frontend(user.frontend);
            diff.element(edit, scope, SetId::Slots(user.lane), element);
        }
    }

    /// What the pool's slots hold.
    fn targets(&self, pool: Policy) -> &[Target] {
        match &self.uneven[pool as usize] {
            Some(uneven) => &uneven.slots,
            None => self.pools[pool as usize].targets(),
        }
    }

    fn classes(&self) -> Classes {
        Policy::ALL.map(|pool| {
            let hash = self.uneven[pool as usize].as_ref().and_then(|it| it.hash);
            Some((Lane::Main.class(self.targets(pool).len())?, hash))
        })
    }

    fn sizes(&self, classes: Classes, edit: Edit, diff: &mut Diff) {
        let anywhere = classes[Policy::Cluster as usize].is_some();
        for Use {
            frontend,
            lane,
            pool,
        } in uses(&self.route)
        {
            match classes[pool as usize] {
                Some((class, hash)) => {
                    list(
                        frontend,
                        SetId::Upto(lane, class.min(lane.capacity())),
                        edit,
                        diff,
                    );
                    if let Some(hash) = hash {
                        list(frontend, SetId::Hashed(lane, hash), edit, diff);
                    }
                }
                None if anywhere => list(frontend, SetId::Elsewhere, edit, diff),
                None => {}
            }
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

fn append(slots: &mut Slots, target: Target, edits: &mut Vec<SlotEdit>) -> bool {
    let is_new = slots.position(target).is_none();
    if is_new {
        edits.push((Edit::Add, slots.targets().len(), target));
        slots.push(target);
    }
    is_new
}

fn remove(slots: &mut Slots, target: Target, edits: &mut Vec<SlotEdit>) -> bool {
    let Some(hole) = slots.position(target) else {
        return false;
    };
    edits.push((Edit::Delete, hole, target));
    slots.swap_remove(hole);
    if let Some(&moved) = slots.targets().get(hole) {
        edits.push((Edit::Delete, slots.targets().len(), moved));
        edits.push((Edit::Add, hole, moved));
    }
    true
}

fn differences(before: &[Target], after: &[Target]) -> Vec<SlotEdit> {
    let mut edits = Vec::new();
    for (edit, these, those) in [(Edit::Delete, before, after), (Edit::Add, after, before)] {
        for (index, target) in these.iter().enumerate() {
            if those.get(index) != Some(target) {
                edits.push((edit, index, *target));
            }
        }
    }
    edits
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
