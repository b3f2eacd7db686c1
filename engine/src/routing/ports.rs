//! The state of every port, and what has changed since it was last published.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};

use super::endpoints::{Endpoints, Memberships, Tally};
use super::selection::{Listing, Selection};
use super::{Endpoint, Membership, PortChange, PortId, Route, Shares, Sizes, Slice, Target};

/// A port exists as soon as its Service or one of its slices does.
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
    dirty: BTreeMap<PortId, Dirty>,
    sizes: Sizes,
}

impl Ports {
    /// Replaces one version of a slice with another, touching only what differs.
    pub fn replace_slice(
        &mut self,
        old: Option<&Slice>,
        new: Option<&Slice>,
        zone: Option<&String>,
    ) {
        for port in slice_ports(old).merge_join_by(slice_ports(new), |a, b| a.0.cmp(&b.0)) {
            let (id, old, new) = match port {
                EitherOrBoth::Both((id, old), (_, new)) => (id, old, new),
                EitherOrBoth::Left((id, old)) => (id, old, &[][..]),
                EitherOrBoth::Right((id, new)) => (id, &[][..], new),
            };
            self.replace_endpoints(id, old, new, zone);
        }
    }

    fn replace_endpoints(
        &mut self,
        (id, number): (PortId, u16),
        old: &[Endpoint],
        new: &[Endpoint],
        zone: Option<&String>,
    ) {
        let port = self.ports.entry(id.clone()).or_default();
        let dirty = self.dirty.entry(id).or_default();
        port.endpoints.expect(new.len().saturating_sub(old.len()));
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
            // An unpublished port will announce all of its endpoints anyway.
            if port.published.is_some() {
                dirty.targets.push((target, port.endpoints.winner(target)));
            }
            edit(&mut port.endpoints, target, Listing::new(endpoint, zone));
        }
    }

    pub fn set_suspended(&mut self, id: &PortId, target: Target, suspended: bool) {
        let Some(port) = self.ports.get_mut(id) else {
            return;
        };
        let dirty = self.dirty.entry(id.clone()).or_default();
        dirty.targets.push((target, port.endpoints.winner(target)));
        port.endpoints.set_suspended(target, suspended);
    }

    pub fn reroute(&mut self, ports: Vec<PortId>) {
        for id in ports {
            self.dirty.entry(id).or_default().route = true;
        }
    }

    /// Returns what changed since the last call. `route` is asked only about rerouted ports.
    pub fn publish(&mut self, route: impl Fn(&PortId) -> Option<Route>) -> Vec<PortChange> {
        let mut changes = Vec::new();
        for (id, dirty) in std::mem::take(&mut self.dirty) {
            let port = self.ports.entry(id.clone()).or_default();
            let before = port.published.take();
            let route = match dirty.route {
                true => route(&id).map(Arc::new),
                false => before.as_ref().map(|before| before.route.clone()),
            };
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
            if route.is_none() && port.endpoints.is_empty() {
                self.ports.remove(&id);
            }
            let change = PortChange {
                port: id,
                route,
                previous: before.map(|before| before.route),
                endpoints,
                before: memberships,
                shares: None,
            };
            if change.is_rerouted() || !change.endpoints.is_empty() {
                changes.push(change);
            }
        }
        changes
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

/// Each port of a slice with its number, in order, and the endpoints that it has.
fn slice_ports(slice: Option<&Slice>) -> impl Iterator<Item = ((PortId, u16), &[Endpoint])> {
    slice.into_iter().flat_map(|slice| {
        slice.ports.iter().map(|(name, number)| {
            let id = PortId {
                service: slice.service.clone(),
                family: slice.family,
                name: name.clone(),
            };
            ((id, *number), &*slice.endpoints)
        })
    })
}
