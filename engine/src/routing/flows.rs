//! Which conntrack entries a change has made stale.
//!
//! A nat chain sees only a flow's first packet. So a UDP flow keeps going to a
//! dead endpoint, and an unanswered flow of any protocol escapes later rules
//! and keeps its endpoint, until its entry is deleted.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};

use ipnet::IpNet;
use sluice_proto::conntrack::{Filter, Flow};
use sluice_proto::netlink::Protocol;

use super::{Frontend, PortChange, PortId, Target};

/// The serving endpoints of each UDP port.
#[derive(Debug, Default)]
pub struct Serving(HashMap<PortId, HashSet<Target>>);

impl Serving {
    pub fn is_concerned(change: &PortChange) -> bool {
        change.port.name.protocol == Protocol::Udp
    }

    pub fn learn(&mut self, change: PortChange) {
        if change.route.is_none() {
            self.0.remove(&change.port);
            return;
        }
        let serving = self.0.entry(change.port).or_default();
        for (target, standing) in change.endpoints {
            match standing.serving {
                true => serving.insert(target),
                false => serving.remove(&target),
            };
        }
    }

    fn has(&self, port: &PortId, target: Target) -> bool {
        self.0.get(port).is_some_and(|all| all.contains(&target))
    }
}

#[derive(Clone, Debug)]
struct Owner {
    port: PortId,
    /// `None` admits all.
    sources: Option<Vec<IpNet>>,
}

impl Owner {
    fn admits(&self, flow: &Flow<'_>) -> bool {
        let holds_source = |range: &IpNet| range.contains(&flow.source.ip());
        let ranges = self.sources.as_ref();
        ranges.is_none_or(|ranges| ranges.iter().any(holds_source))
    }
}

/// The frontends whose flows need a look.
#[derive(Clone, Debug, Default)]
pub struct Suspects {
    /// Those with a new route, or of UDP. One without an owner is gone.
    owners: HashMap<Frontend, Option<Owner>>,
    /// Those of TCP and SCTP that have lost an endpoint, or are gone.
    shrunk: HashSet<Frontend>,
}

impl Suspects {
    pub fn note(&mut self, change: &PortChange) {
        if change.is_rerouted() {
            self.note_owner(change);
            return;
        }
        let mut standings = change.endpoints.iter().zip(&change.before);
        if !standings.any(|((_, now), before)| before.serving && !now.serving) {
            return;
        }
        if Serving::is_concerned(change) {
            self.note_owner(change);
        } else {
            let frontends = change.route.iter().flat_map(|route| &route.frontends);
            self.shrunk.extend(frontends.map(|&(frontend, _)| frontend));
        }
    }

    fn note_owner(&mut self, change: &PortChange) {
        for &(frontend, _) in change.previous.iter().flat_map(|route| &route.frontends) {
            // The frontend's heir may have been noted already.
            let noted = self.owners.get(&frontend).and_then(Option::as_ref);
            if noted.is_none_or(|owner| owner.port == change.port) {
                self.note_gone(frontend);
            }
        }
        let Some(route) = &change.route else { return };
        for &(frontend, exposure) in &route.frontends {
            let owner = Owner {
                port: change.port.clone(),
                sources: route.guard(exposure).map(<[_]>::to_vec),
            };
            self.owners.insert(frontend, Some(owner));
        }
    }

    pub fn note_gone(&mut self, frontend: Frontend) {
        if frontend.protocol == Protocol::Udp {
            self.owners.insert(frontend, None);
        } else {
            self.owners.remove(&frontend);
            self.shrunk.insert(frontend);
        }
    }

    pub fn merge(&mut self, later: Self) {
        self.owners.extend(later.owners);
        self.shrunk.extend(later.shrunk);
    }

    /// Takes over what `later` knows of these frontends, and adds no other.
    pub fn refresh(&mut self, later: &Self) {
        for (frontend, owner) in &mut self.owners {
            if let Some(newer) = later.owners.get(frontend) {
                owner.clone_from(newer);
            }
        }
    }

    pub fn only(&self, frontends: &HashSet<Frontend>) -> Self {
        let owner = |frontend| Some((frontend, self.owners.get(&frontend)?.clone()));
        Self {
            owners: frontends.iter().copied().filter_map(owner).collect(),
            shrunk: &self.shrunk & frontends,
        }
    }

    /// Some may come twice.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.owners.keys().chain(&self.shrunk).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.shrunk.is_empty()
    }

    /// Whether only attempts to reach a lost endpoint are at stake. Those are repeated after seconds.
    pub fn can_wait(&self) -> bool {
        self.owners.is_empty()
    }

    pub fn has_udp(&self) -> bool {
        let mut frontends = self.owners.keys();
        frontends.any(|frontend| frontend.protocol == Protocol::Udp)
    }

    /// The dumps that cover every suspect: one for each family and protocol, those of UDP first.
    pub fn filters(&self) -> Vec<Filter> {
        let mut ports = BTreeMap::new();
        for frontend in self.frontends() {
            let (kind, port) = ((frontend.family(), frontend.protocol), Some(frontend.port));
            let shared = ports.entry(kind).or_insert(port);
            *shared = shared.filter(|_| *shared == port);
        }
        let filters = ports.into_iter().map(|((family, protocol), port)| Filter {
            family,
            protocol,
            port,
            unreplied_only: protocol != Protocol::Udp,
        });
        let mut filters: Vec<_> = filters.collect();
        filters.sort_by_key(|filter| filter.protocol != Protocol::Udp);
        filters
    }

    /// `serves` is asked only about unanswered TCP and SCTP: see [`super::Routing::serves`].
    pub fn is_stale(
        &self,
        flow: &Flow<'_>,
        serving: &Serving,
        serves: impl FnOnce(Frontend, Target) -> bool,
    ) -> bool {
        let frontend = Frontend::of(flow);
        let target = flow.reply_source.into();
        let translated = flow.reply_source != flow.destination;
        let noted = self.owners.get(&frontend);
        if flow.protocol == Protocol::Udp {
            return match noted {
                None => false,
                Some(None) => translated,
                Some(Some(owner)) => {
                    !serving.has(&owner.port, target) || (!flow.replied && !owner.admits(flow))
                }
            };
        }
        // An established connection outlives its endpoint's removal, and its frontend.
        if flow.replied {
            return false;
        }
        match noted {
            Some(Some(owner)) => !translated || !owner.admits(flow) || !serves(frontend, target),
            _ => translated && self.shrunk.contains(&frontend) && !serves(frontend, target),
        }
    }
}
