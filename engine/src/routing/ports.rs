//! The state of every port, and what has changed since it was last published.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};

use super::deferred::{Deferred, Place};
use super::endpoints::{Endpoints, Memberships, Tally};
use super::selection::{Listing, Selection};
use super::{
    Endpoint, Membership, ObjectName, PortChange, PortId, Route, Shares, Sizes, Slice, Target,
};

/// A port exists only while its Service has it: a slice alone may name thousands.
#[derive(Debug, Default)]
struct Port {
    endpoints: Endpoints,
    published: Option<Published>,
}

#[derive(Debug)]
struct Published {
    route: Arc<Route>,
    selection: Selection,
    tally: Tally,
}

#[derive(Debug, Default)]
struct Dirty {
    route: bool,
    /// Each with the listing that it had before the edit.
    targets: Vec<(Target, Option<Listing>)>,
    /// The slices that have changed, each as the port last saw it.
    slices: BTreeMap<ObjectName, Arc<Seen>>,
    /// A frontend changes hands, so another port must change in the same commit.
    is_urgent: bool,
    place: Option<Place>,
}

/// A version of a slice, and the node's zone at the time.
#[derive(Debug)]
pub struct Seen {
    pub slice: Option<Slice>,
    pub zone: Option<String>,
}

/// What ports are made from.
pub struct Sources<'a> {
    pub slices: &'a HashMap<ObjectName, Slice>,
    pub zone: Option<&'a String>,
    /// It is asked only about rerouted ports.
    pub route: &'a dyn Fn(&PortId) -> Option<Route>,
}

/// What one step has done.
#[derive(Debug, Default)]
pub struct Step {
    pub changes: Vec<PortChange>,
    /// The Services with ports that it has left for later.
    pub deferred: Vec<ObjectName>,
    /// About how many elements the changes will write.
    work: usize,
}

/// A published port at one moment, at a cost that ignores the number of its endpoints.
#[derive(Debug)]
pub struct Snapshot {
    pub port: PortId,
    pub route: Arc<Route>,
    pub memberships: Memberships,
    pub shares: Option<Arc<Shares>>,
}

impl Snapshot {
    /// The port as if it were new.
    pub fn change(self) -> PortChange {
        PortChange {
            port: self.port,
            route: Some(self.route),
            previous: None,
            endpoints: self.memberships.list(),
            before: Vec::new(),
            shares: self.shares,
        }
    }
}

#[derive(Debug, Default)]
pub struct Ports {
    /// Boxed, because up to half of a map's room is empty.
    ports: HashMap<PortId, Box<Port>>,
    /// By the update at hand.
    dirty: BTreeMap<PortId, Dirty>,
    deferred: Deferred<Dirty>,
    /// Each Service's name with those of its slices.
    slices: BTreeSet<(ObjectName, ObjectName)>,
    sizes: Sizes,
}

impl Ports {
    /// Notes that a slice has changed. Each port looks at it when it is next published.
    pub fn replace_slice(&mut self, name: &ObjectName, old: Seen, new: Option<&Slice>) {
        let [from, to] = [old.slice.as_ref(), new].map(|slice| Some(&slice?.service));
        if from != to {
            let pair = |service: &ObjectName| (service.clone(), name.clone());
            from.map(|service| self.slices.remove(&pair(service)));
            self.slices.extend(to.map(pair));
        }
        let old = Arc::new(old);
        for id in slice_ports(old.slice.as_ref())
            .merge(slice_ports(new))
            .dedup()
        {
            if self.ports.contains_key(&id) {
                let seen = self.mark(id).slices.entry(name.clone());
                seen.or_insert_with(|| old.clone());
            }
        }
    }

    /// Takes up the work that was deferred for the port, if any.
    fn mark(&mut self, id: PortId) -> &mut Dirty {
        self.dirty
            .entry(id)
            .or_insert_with_key(|id| match self.deferred.remove(id) {
                Some((place, dirty)) => Dirty {
                    place: Some(place),
                    ..dirty
                },
                None => Dirty::default(),
            })
    }

    /// It is about the port as published, so deferred work stays deferred.
    pub fn set_suspended(&mut self, id: &PortId, target: Target, suspended: bool) {
        let Some(port) = self.ports.get_mut(id) else {
            return;
        };
        let dirty = self.dirty.entry(id.clone()).or_default();
        dirty.targets.push((target, port.endpoints.winner(target)));
        port.endpoints.set_suspended(target, suspended);
    }

    /// Several ports are published together, since they may trade frontends.
    pub fn reroute(&mut self, ports: Vec<PortId>) {
        let is_urgent = !ports.iter().all_equal();
        for id in ports {
            let dirty = self.mark(id);
            dirty.route = true;
            dirty.is_urgent |= is_urgent;
        }
    }

    pub fn deferred(&self) -> &Deferred<impl Default> {
        &self.deferred
    }

    /// Publishes what has changed since the last call, and defers what exceeds the work allowed.
    pub fn publish(&mut self, sources: &Sources<'_>, most_work: usize) -> Step {
        let mut step = Step::default();
        for (id, dirty) in std::mem::take(&mut self.dirty) {
            if step.work < most_work || dirty.is_urgent {
                self.publish_port(id, dirty, sources, &mut step);
            } else {
                step.deferred.push(id.service.clone());
                self.deferred.push(id, dirty.place, dirty);
            }
        }
        step.deferred.dedup();
        step
    }

    pub fn publish_deferred(&mut self, sources: &Sources<'_>, most_work: usize) -> Step {
        let mut step = Step::default();
        while step.work < most_work
            && let Some((id, dirty)) = self.deferred.pop()
        {
            self.publish_port(id, dirty, sources, &mut step);
        }
        step.changes.sort_by(|a, b| a.port.cmp(&b.port));
        step
    }

    fn publish_port(
        &mut self,
        id: PortId,
        mut dirty: Dirty,
        sources: &Sources<'_>,
        step: &mut Step,
    ) {
        let port = self.ports.entry(id.clone()).or_default();
        let before = port.published.take();
        let route = match dirty.route {
            true => (sources.route)(&id).map(Arc::new),
            false => before.as_ref().map(|before| before.route.clone()),
        };
        let mut compared = 0;
        if route.is_some() && before.is_none() {
            let first = (id.service.clone(), ObjectName::new("", ""));
            let pairs = self.slices.range(first..);
            for (_, name) in pairs.take_while(|(service, _)| *service == id.service) {
                let slices = [None, sources.slices.get(name)];
                compared += port.replace_slice(&id, slices, sources.zone, None);
            }
        } else if route.is_some() {
            for (name, seen) in &dirty.slices {
                let (mut old, new) = (seen.slice.as_ref(), sources.slices.get(name));
                let targets = &mut dirty.targets;
                if seen.zone.as_ref() != sources.zone {
                    let slices = [old.take(), None];
                    port.replace_slice(&id, slices, seen.zone.as_ref(), Some(targets));
                }
                compared += port.replace_slice(&id, [old, new], sources.zone, Some(targets));
            }
        }
        port.published = route.clone().map(|route| Published {
            route,
            selection: port.endpoints.selection(),
            tally: port.endpoints.tally(),
        });
        for (state, by) in [(&before, -1), (&port.published, 1)] {
            if let Some(Published { route, tally, .. }) = state {
                self.sizes.count(id.family, route, *tally, by);
            }
        }
        let (endpoints, memberships) = port.news(before.as_ref(), dirty.targets);
        let change = PortChange {
            port: id,
            route,
            previous: before.map(|before| before.route),
            endpoints,
            before: memberships,
            shares: None,
        };
        step.work += change.work(&port.endpoints, compared);
        if change.route.is_none() {
            self.ports.remove(&change.port);
        }
        if change.is_rerouted() || !change.endpoints.is_empty() {
            step.changes.push(change);
        }
    }

    pub fn snapshots(&self) -> impl Iterator<Item = Snapshot> {
        self.ports.iter().filter_map(|(id, port)| {
            Some(Snapshot {
                port: id.clone(),
                route: port.published.as_ref()?.route.clone(),
                memberships: port.endpoints.memberships(),
                shares: None,
            })
        })
    }

    pub fn snapshot(&self, id: &PortId) -> Option<Snapshot> {
        let port = self.ports.get(id)?;
        Some(Snapshot {
            port: id.clone(),
            route: port.published.as_ref()?.route.clone(),
            memberships: port.endpoints.memberships(),
            shares: None,
        })
    }

    pub fn route(&self, id: &PortId) -> Option<&Route> {
        Some(&self.ports.get(id)?.published.as_ref()?.route)
    }

    pub fn published(&self) -> impl Iterator<Item = (&PortId, &Route, &Endpoints)> {
        let ports = self.ports.iter();
        ports.filter_map(|(id, port)| Some((id, &*port.published.as_ref()?.route, &port.endpoints)))
    }

    pub fn endpoints(&self, id: &PortId) -> Option<&Endpoints> {
        Some(&self.ports.get(id)?.endpoints)
    }

    pub fn sizes(&self) -> Sizes {
        self.sizes
    }
}

impl Port {
    /// Replaces one version of a slice with another. Returns how many endpoints it compared.
    fn replace_slice(
        &mut self,
        id: &PortId,
        [old, new]: [Option<&Slice>; 2],
        zone: Option<&String>,
        mut targets: Option<&mut Vec<(Target, Option<Listing>)>>,
    ) -> usize {
        let mut compared = 0;
        for pair in numbers(old, id).merge_join_by(numbers(new, id), |a, b| a.0.cmp(&b.0)) {
            let (number, old, new) = match pair {
                EitherOrBoth::Both((number, old), (_, new)) => (number, old, new),
                EitherOrBoth::Left((number, old)) => (number, old, &[][..]),
                EitherOrBoth::Right((number, new)) => (number, &[][..], new),
            };
            self.replace_endpoints(number, old, new, zone, targets.as_deref_mut());
            compared += old.len().max(new.len());
        }
        compared
    }

    /// Touches only what differs. A new port needs no `targets`: it announces all its endpoints.
    fn replace_endpoints(
        &mut self,
        number: u16,
        old: &[Endpoint],
        new: &[Endpoint],
        zone: Option<&String>,
        mut targets: Option<&mut Vec<(Target, Option<Listing>)>>,
    ) {
        self.endpoints.expect(new.len().saturating_sub(old.len()));
        let pairs = || old.iter().merge_join_by(new, Ord::cmp);
        let edit = |edit: fn(&mut Endpoints, Target, Listing)| move |endpoint| (endpoint, edit);
        let gone = pairs().filter_map(EitherOrBoth::just_left);
        let come = pairs().filter_map(EitherOrBoth::just_right);
        // Removals come first, so that a successor needs no more room than there is.
        let removals = gone.map(edit(Endpoints::remove));
        for (endpoint, edit) in removals.chain(come.map(edit(Endpoints::add))) {
            let target = Target {
                ip: endpoint.ip,
                port: number,
            };
            if let Some(targets) = &mut targets {
                targets.push((target, self.endpoints.winner(target)));
            }
            edit(&mut self.endpoints, target, Listing::new(endpoint, zone));
        }
    }

    /// The memberships that may have changed, and what each was.
    fn news(
        &self,
        before: Option<&Published>,
        mut targets: Vec<(Target, Option<Listing>)>,
    ) -> (Vec<(Target, Membership)>, Vec<Membership>) {
        let (endpoints, Some(now)) = (&self.endpoints, &self.published) else {
            return Default::default();
        };
        let Some(before) = before else {
            return (endpoints.memberships().list(), Vec::new());
        };
        if before.selection != now.selection {
            let all = endpoints.targets();
            targets.extend(all.map(|target| (target, endpoints.winner(target))));
        }
        // The sort is stable, so what stays of each endpoint is its first listing.
        targets.sort_by_key(|(target, _)| *target);
        targets.dedup_by_key(|(target, _)| *target);
        let under = |published: &Published, listing: Option<Listing>| {
            listing
                .map(|listing| published.selection.membership(listing))
                .unwrap_or_default()
        };
        let both = |(target, old)| {
            (
                (target, under(now, endpoints.winner(target))),
                under(before, old),
            )
        };
        targets.into_iter().map(both).unzip()
    }
}

/// In order.
fn slice_ports(slice: Option<&Slice>) -> impl Iterator<Item = PortId> {
    slice.into_iter().flat_map(|slice| {
        slice.ports.iter().map(|(name, _)| PortId {
            service: slice.service.clone(),
            family: slice.family,
            name: name.clone(),
        })
    })
}

/// Each number that a slice gives a port, in order, and the endpoints that it has.
fn numbers<'a>(
    slice: Option<&'a Slice>,
    id: &'a PortId,
) -> impl Iterator<Item = (u16, &'a [Endpoint])> {
    let slice = slice.filter(|slice| slice.service == id.service && slice.family == id.family);
    slice.into_iter().flat_map(|slice| {
        let first = slice.ports.partition_point(|(name, _)| *name < id.name);
        let ports = slice.ports[first..].iter();
        let named = ports.take_while(|(name, _)| *name == id.name);
        named.map(|&(_, number)| (number, &*slice.endpoints))
    })
}
