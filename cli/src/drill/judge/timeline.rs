//! Sorts what the watches and the journals say into a lane for each pod.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use sluice_proto::admin::{self, Entry};

use crate::clock::{Offset, Window, seconds};
use crate::cluster::pod::{self, Pod};
use crate::cluster::slice::{Conditions, Slice};
use crate::cluster::watch::Update;
use crate::drill::receipt::format::{Exit, Lane, Listing, Role, Routing, Subject};
use crate::fleet::journal::News;

/// The exit code after SIGKILL.
const KILLED: i32 = 137;

/// The kubelet counts the grace period in whole seconds.
const GRACE_ROUNDING: f64 = 2.0;

#[derive(Debug)]
pub struct Timeline {
    port: admin::Port,
    pub lanes: Vec<Lane>,
    places: HashMap<String, usize>,
    slices: BTreeMap<String, Slice>,
    /// A restart's exit stays in the pod's status, and must count once.
    exits: Vec<(String, pod::Exit)>,
    /// When the kubelet said that it was stopping each pod's serving container.
    stopping: HashMap<String, Timestamp>,
    /// They get their pods at the end, since a journal can be ahead of the watches.
    moves: Vec<(IpAddr, Routing)>,
    pub offsets: BTreeMap<String, Offset>,
    /// The nodes of which some moves may be unknown, and why.
    pub unseen: BTreeMap<String, String>,
    pub caveats: BTreeSet<String>,
    pub last_change: Timestamp,
}

impl Timeline {
    pub fn new(port: admin::Port, now: Timestamp) -> Self {
        Self {
            port,
            lanes: Vec::new(),
            places: HashMap::new(),
            slices: BTreeMap::new(),
            exits: Vec::new(),
            stopping: HashMap::new(),
            moves: Vec::new(),
            offsets: BTreeMap::new(),
            unseen: BTreeMap::new(),
            caveats: BTreeSet::new(),
            last_change: now,
        }
    }

    /// For a pod that was there first: its earlier exits are no part of the drill.
    pub fn begin_with(&mut self, at: Timestamp, pod: Pod, role: Role) {
        let earlier = pod.exits.iter().map(|e| (pod.id.uid.clone(), e.clone()));
        self.exits.extend(earlier);
        self.see_pod(at, Update::Put(pod), |_| role);
    }

    pub fn see_pod(&mut self, at: Timestamp, update: Update<Pod>, role: impl Fn(&Pod) -> Role) {
        let Some((pod, gone)) = self.unwrap(at, update) else {
            return;
        };
        let known = |exit: &&pod::Exit| self.exits.contains(&(pod.id.uid.clone(), (*exit).clone()));
        let fresh = pod
            .exits
            .iter()
            .filter(|e| !known(e))
            .cloned()
            .collect_vec();
        let offset = pod
            .id
            .node
            .as_ref()
            .and_then(|n| self.offsets.get(n).copied());
        let lane = self.lane(&pod.id.uid);
        // A pod that has ended may give up its addresses.
        let addresses = lane.pod.addresses.iter().chain(&pod.id.addresses);
        lane.pod = pod::Identity {
            addresses: addresses.copied().unique().collect(),
            ..pod.id.clone()
        };
        lane.role = role(&pod);
        let addressed = !lane.pod.addresses.is_empty();
        for (time, happened) in [
            (&mut lane.addressed, addressed),
            (&mut lane.ready, pod.ready),
            (&mut lane.deleted, pod.deleting || gone),
            (&mut lane.gone, gone),
        ] {
            note(time, happened, at);
        }
        let since = lane.deleted.or(lane.addressed).unwrap_or(at);
        lane.exits.extend(fresh.iter().map(|exit| Exit {
            container: exit.container.clone(),
            code: exit.code,
            at: exit_window(exit, offset, since, at),
            forced: false,
        }));
        let uid = &pod.id.uid;
        self.exits
            .extend(fresh.into_iter().map(|e| (uid.clone(), e)));
    }

    pub fn see_slice(&mut self, at: Timestamp, update: Update<Slice>) {
        match self.unwrap(at, update) {
            Some((slice, true)) => self.slices.remove(&slice.name),
            Some((slice, false)) => self.slices.insert(slice.name.clone(), slice),
            None => return,
        };
        let mut listed = HashMap::<String, Conditions>::new();
        let slices = std::mem::take(&mut self.slices);
        for (port, address, endpoint) in slices.values().flat_map(Slice::targets) {
            let Some(pod) = endpoint.pod.as_ref().filter(|_| *port == self.port) else {
                continue;
            };
            let lane = self.lane(&pod.uid);
            if lane.addressed.is_none() {
                (lane.pod.name, lane.addressed) = (pod.name.clone(), Some(at));
                lane.pod.addresses.push(address.ip());
            }
            // The slices' watch can be ahead of the pods'.
            note(&mut lane.deleted, endpoint.conditions.terminating, at);
            let best = listed.entry(pod.uid.clone()).or_insert(endpoint.conditions);
            *best = std::cmp::min_by_key(*best, endpoint.conditions, |c| c.state());
        }
        self.slices = slices;
        for lane in &mut self.lanes {
            let conditions = listed.get(&lane.pod.uid).copied();
            if lane.listings.last().and_then(|last| last.conditions) != conditions {
                lane.listings.push(Listing { at, conditions });
            }
        }
    }

    pub fn see_stopping(&mut self, at: Timestamp, uid: String) {
        self.stopping.entry(uid).or_insert(at);
    }

    pub fn hear(&mut self, now: Timestamp, node: String, news: News) {
        let trouble = match news {
            News::Following(offset) => {
                self.offsets.insert(node.clone(), offset);
                None
            }
            News::Entry(entry, offset) => {
                self.last_change = now;
                self.record(&node, *entry, offset)
            }
            News::Gap(gap) => Some(gap.to_string()),
            News::Lost(why) => Some(why),
        };
        self.unseen.extend(trouble.map(|why| (node, why)));
    }

    fn record(&mut self, node: &str, entry: Entry, offset: Offset) -> Option<String> {
        let Some(applied) = entry.applied else {
            return Some("its kernel rejected a change".to_owned());
        };
        let moves = entry.moves.iter().filter(|step| step.port == self.port);
        self.moves.extend(moves.map(|step| {
            let routing = Routing {
                node: node.to_owned(),
                at: offset.translate(applied),
                pool: step.pool,
                routed: step.entered,
                reason: step.reason,
            };
            (step.address.ip(), routing)
        }));
        (entry.omitted_moves > 0).then(|| "its journal left out some moves".to_owned())
    }

    /// Where the pods listen that are ready and not deleted.
    pub fn targets(&self) -> Vec<SocketAddr> {
        let stays = |uid: &String| self.lanes[self.places[uid]].deleted.is_none();
        let targets = self.slices.values().flat_map(Slice::targets);
        let targets = targets.filter(|(port, _, endpoint)| {
            let pod = endpoint.pod.as_ref();
            **port == self.port && endpoint.conditions.ready && pod.is_some_and(|p| stays(&p.uid))
        });
        targets.map(|(_, address, _)| address).sorted().collect()
    }

    pub fn finish(mut self, subject: &Subject) -> Vec<Lane> {
        for (ip, routing) in self.moves {
            // A node that lags may drop an address that a newer pod has by now.
            let holds = |lane: &Lane| {
                let mut own = lane.routing.iter();
                let last = own.rfind(|r| r.node == routing.node && r.pool == routing.pool);
                last.map_or(lane.role == Role::Old, |last| last.routed)
            };
            let mut lanes = self.lanes.iter();
            let holder =
                lanes.position(|l| !routing.routed && l.pod.addresses.contains(&ip) && holds(l));
            if let Some(place) = holder.or_else(|| owner(&self.lanes, ip, routing.at.latest)) {
                self.lanes[place].routing.push(routing);
            }
        }
        let sleep = subject.containers.first().and_then(|c| c.pre_stop_seconds);
        for lane in &mut self.lanes {
            let Some(deleted) = lane.deleted.filter(|_| lane.role != Role::Other) else {
                continue;
            };
            let stopping = self.stopping.get(&lane.pod.uid);
            lane.signal = stopping.zip(sleep).map(|(&said, sleep)| {
                let sleep = SignedDuration::from_secs(sleep.min(subject.grace_seconds).into());
                Window {
                    earliest: deleted.min(said) + sleep,
                    latest: deleted.max(said) + sleep,
                }
            });
            for exit in &mut lane.exits {
                let lasted = seconds(deleted, exit.at.latest) + GRACE_ROUNDING;
                exit.forced = exit.code == KILLED && lasted >= subject.grace_seconds.into();
            }
        }
        self.lanes
    }

    /// The object, and whether it is gone.
    fn unwrap<T>(&mut self, at: Timestamp, update: Update<T>) -> Option<(T, bool)> {
        self.last_change = self.last_change.max(at);
        match update {
            Update::Put(object) => Some((object, false)),
            Update::Deleted(object) => Some((object, true)),
            Update::Interrupted(why) => {
                let caveat = format!("a watch broke, so some times may be late: {why}");
                self.caveats.insert(caveat);
                None
            }
            Update::Resumed => None,
        }
    }

    fn lane(&mut self, uid: &str) -> &mut Lane {
        let place = *self.places.entry(uid.to_owned()).or_insert_with(|| {
            let mut lane = Lane::default();
            uid.clone_into(&mut lane.pod.uid);
            self.lanes.push(lane);
            self.lanes.len() - 1
        });
        &mut self.lanes[place]
    }
}

/// Keeps the earliest time at which something was seen to have happened.
fn note(time: &mut Option<Timestamp>, happened: bool, at: Timestamp) {
    *time = time.iter().copied().chain(happened.then_some(at)).min();
}

/// The place of the pod that had an address at a time. Addresses are used again.
pub fn owner(lanes: &[Lane], ip: IpAddr, at: Timestamp) -> Option<usize> {
    let with = lanes.iter().positions(|l| l.pod.addresses.contains(&ip));
    let with = with
        .sorted_by_key(|&place| lanes[place].addressed)
        .collect_vec();
    let latest = with
        .iter()
        .rfind(|&&place| lanes[place].addressed <= Some(at));
    latest.or(with.first()).copied()
}

/// The kubelet's stamp, narrowed by `since`. Without one, all the time from then until it was seen.
fn exit_window(
    exit: &pod::Exit,
    offset: Option<Offset>,
    since: Timestamp,
    seen: Timestamp,
) -> Window {
    match offset.and_then(|offset| exit.window(offset, seen)) {
        Some(stamped) if since <= stamped.latest => Window {
            earliest: stamped.earliest.max(since),
            ..stamped
        },
        Some(stamped) => stamped,
        None => Window {
            earliest: since,
            latest: seen,
        },
    }
}
