//! Sorts what is seen into changes, and says when each is ready to print. It has no clock of its own.
//!
//! Pods, slices, Events and journals arrive on separate connections, so in any order.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::change::{Change, Direction, Step};
use super::nodes::{Node, Nodes};
use super::report::{Account, Line};
use crate::clock::{Offset, seconds};
use crate::cluster::pod::{Identity, Pod};
use crate::cluster::service::Service;
use crate::cluster::slice::{Conditions, Endpoint, Slice, State};
use crate::cluster::watch::{Sighting, Update};
use crate::fleet::journal::News;
use crate::summary::{Group, Remark};

/// How long a change that looks whole stays open for what was overtaken.
const SETTLE_SECONDS: f64 = 1.0;
/// How long to wait for a hop before it is shown as unknown. Also how old a probe's failure may be.
const PATIENCE_SECONDS: f64 = 10.0;

pub struct Timeline {
    service: Service,
    /// By UID.
    pods: HashMap<String, Pod>,
    probes: HashMap<String, (Timestamp, String)>,
    slices: HashMap<String, Slice>,
    nodes: Nodes,
    /// Oldest first, each with what has been printed of it.
    open: Vec<(Change, Option<Account>)>,
    count: usize,
    /// Those without nodes are about the API.
    notices: Vec<Group<Remark>>,
    lost: HashSet<String>,
    broken_watches: usize,
    /// A resumed watch first catches up.
    catching_up_until: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Pod,
    Slice,
}

impl Timeline {
    pub fn new(
        service: Service,
        pods: Vec<Pod>,
        slices: Vec<Slice>,
        offsets: impl IntoIterator<Item = (String, Option<Offset>)>,
    ) -> Self {
        let (mut nodes, mut lost) = (Nodes::default(), HashSet::new());
        for (name, offset) in offsets {
            lost.extend(offset.is_none().then(|| name.clone()));
            nodes.all.insert(name, Node { offset, gap: None });
        }
        Self {
            service,
            pods: pods.into_iter().map(|p| (p.id.uid.clone(), p)).collect(),
            probes: HashMap::new(),
            slices: slices.into_iter().map(|s| (s.name.clone(), s)).collect(),
            nodes,
            open: Vec::new(),
            count: 0,
            notices: Vec::new(),
            lost,
            broken_watches: 0,
            catching_up_until: Timestamp::MIN,
        }
    }

    pub fn see(&mut self, at: Timestamp, sighting: Sighting) {
        match sighting {
            Sighting::Pod(Update::Put(pod)) => self.see_pod(at, pod),
            Sighting::Pod(Update::Deleted(pod)) => {
                let id = pod.id.clone();
                self.see_pod(at, pod);
                let listed = self.states(&id).values().any(|&s| s != State::Unusable);
                if listed || self.open.iter().any(|(change, _)| change.pod.uid == id.uid) {
                    self.change(at, &id, Direction::Out, Source::Pod).gone = Some(at);
                }
                self.pods.remove(&id.uid);
                self.probes.remove(&id.uid);
            }
            Sighting::Slice(Update::Put(slice)) => self.see_slice(at, slice),
            Sighting::Slice(Update::Deleted(slice)) => {
                let (name, endpoints) = (slice.name.clone(), Vec::new());
                self.see_slice(at, Slice { endpoints, ..slice });
                self.slices.remove(&name);
            }
            Sighting::ProbeFailed { uid, message } => self.see_probe(at, uid, message),
            Sighting::Pod(Update::Interrupted(why)) | Sighting::Slice(Update::Interrupted(why)) => {
                self.broken_watches += 1;
                self.notify(None, format!("a watch was interrupted: {why}"));
            }
            Sighting::Pod(Update::Resumed) | Sighting::Slice(Update::Resumed) => {
                self.broken_watches = self.broken_watches.saturating_sub(1);
                self.catching_up_until = at + SignedDuration::from_secs_f64(SETTLE_SECONDS);
                self.notify(None, "a watch has resumed".to_owned());
            }
        }
    }

    pub fn hear(&mut self, now: Timestamp, name: String, news: News) {
        let node = self.nodes.all.entry(name.clone()).or_default();
        let notice = match news {
            News::Entry(entry, offset) => return self.nodes.record(now, &name, *entry, offset),
            News::Following(offset) => {
                node.offset = Some(offset);
                self.lost
                    .remove(&name)
                    .then(|| "is followed from here on".to_owned())
            }
            News::Gap(gap) => {
                node.gap = Some(now);
                Some(gap.to_string())
            }
            News::Lost(why) => self
                .lost
                .insert(name.clone())
                .then(|| format!("is out of reach: {why}")),
        };
        if let Some(notice) = notice {
            self.notify(Some(name), notice);
        }
    }

    fn see_pod(&mut self, at: Timestamp, pod: Pod) {
        let old = self.pods.insert(pod.id.uid.clone(), pod.clone());
        // A pod that a new label brings in has a past, which is no news.
        let old = old.unwrap_or_else(|| Pod {
            ready: false,
            ..pod.clone()
        });
        if pod.deleting && !old.deleting {
            self.change(at, &pod.id, Direction::Out, Source::Pod)
                .deleted = Some(at);
        }
        for exit in pod.exits.iter().filter(|exit| !old.exits.contains(exit)) {
            let change = self.change(at, &pod.id, Direction::Out, Source::Pod);
            change.exits.push((at, exit.clone()));
        }
        if pod.ready != old.ready {
            let direction = if pod.ready {
                Direction::In
            } else {
                Direction::Out
            };
            let probe = self.probes.remove(&pod.id.uid);
            let probe =
                probe.filter(|(failed, _)| !pod.ready && seconds(*failed, at) < PATIENCE_SECONDS);
            let change = self.change(at, &pod.id, direction, Source::Pod);
            (change.condition, change.probe) = (Some(at), probe);
        }
    }

    fn see_probe(&mut self, at: Timestamp, uid: String, message: String) {
        let mut changes = self.open.iter_mut().map(|(change, _)| change);
        match changes.rfind(|change| change.pod.uid == uid) {
            // The kubelet sends the Event and the status side by side, so either can come first.
            Some(change) if change.direction == Direction::Out && change.condition.is_some() => {
                change.probe.get_or_insert((at, message));
            }
            _ if self.pods.contains_key(&uid) => drop(self.probes.insert(uid, (at, message))),
            _ => {}
        }
    }

    fn see_slice(&mut self, at: Timestamp, slice: Slice) {
        let (old, new) = (
            self.endpoints(self.slices.get(&slice.name)),
            self.endpoints(Some(&slice)),
        );
        let touched = old
            .iter()
            .chain(new)
            .filter(|e| !(old.contains(e) && new.contains(e)));
        let touched = touched
            .map(|e| (identify(e), e.ip))
            .unique_by(|(id, ip)| (id.uid.clone(), *ip));
        let before = touched
            .map(|(id, ip)| (self.state(&id.uid, ip), id, ip))
            .collect_vec();
        let version = (
            format!("{}/{}", self.service.namespace, slice.name),
            slice.version.clone(),
        );
        let manager = slice.manager.clone();
        self.slices.insert(slice.name.clone(), slice);
        for (before, id, ip) in before {
            let step = Step {
                at,
                version: version.clone(),
                manager: manager.clone(),
                ip,
                conditions: self.conditions(&id.uid, ip),
            };
            if step.state() != before {
                let direction = if step.state() < before {
                    Direction::In
                } else {
                    Direction::Out
                };
                let change = self.change(at, &id, direction, Source::Slice);
                change.states.insert(ip, step.state());
                change.steps.push(step);
            }
        }
    }

    /// No node takes note of a slice that has none of the Service's ports.
    fn endpoints<'a>(&self, slice: Option<&'a Slice>) -> &'a [Endpoint] {
        let served =
            slice.filter(|slice| slice.ports.iter().any(|(port, _)| self.service.has(port)));
        served.map_or(&[], |slice| &slice.endpoints)
    }

    fn conditions(&self, uid: &str, ip: IpAddr) -> Option<Conditions> {
        let all = self
            .slices
            .values()
            .flat_map(|slice| self.endpoints(Some(slice)));
        let own = all.filter(|endpoint| endpoint.ip == ip && identify(endpoint).uid == uid);
        own.map(|endpoint| endpoint.conditions)
            .min_by_key(|c| c.state())
    }

    fn state(&self, uid: &str, ip: IpAddr) -> State {
        self.conditions(uid, ip)
            .map_or(State::Unusable, Conditions::state)
    }

    fn states(&self, pod: &Identity) -> BTreeMap<IpAddr, State> {
        let addresses = pod.addresses.iter();
        addresses
            .map(|&ip| (ip, self.state(&pod.uid, ip)))
            .collect()
    }

    /// The pod's last change in this direction, unless this source has gone the other way since.
    fn change(
        &mut self,
        at: Timestamp,
        pod: &Identity,
        direction: Direction,
        source: Source,
    ) -> &mut Change {
        let has_source = |change: &Change| match source {
            Source::Pod => change.has_pod_news(),
            Source::Slice => !change.steps.is_empty(),
        };
        let fits = |change: &Change| {
            change.pod.uid == pod.uid && (change.direction == direction || has_source(change))
        };
        let index = self.open.iter().rposition(|(change, _)| fits(change));
        let index = index.filter(|&index| self.open[index].0.direction == direction);
        let known = self.pods.get(&pod.uid).map(|known| &known.id);
        let index = index.unwrap_or(self.open.len());
        if index == self.open.len() {
            self.count += 1;
            let pod = known.filter(|id| !id.addresses.is_empty()).unwrap_or(pod);
            let change = Change {
                number: self.count,
                pod: pod.clone(),
                watched: false,
                direction,
                probe: None,
                deleted: None,
                condition: None,
                exits: Vec::new(),
                gone: None,
                steps: Vec::new(),
                states: self.states(pod),
                last_news: at,
                late: false,
            };
            self.open.push((change, None));
        }
        let change = &mut self.open[index].0;
        change.watched |= known.is_some();
        change.late |= self.broken_watches > 0 || at < self.catching_up_until;
        change.last_news = change.last_news.max(at);
        change
    }

    /// The notices, the changes that are over, and the first part of those that wait for an exit.
    pub fn due(&mut self, now: Timestamp) -> Vec<Line> {
        let mut lines = self.take_notices();
        for (change, mut printed) in std::mem::take(&mut self.open) {
            let answered = change
                .steps
                .iter()
                .all(|step| self.nodes.have_answered(&step.version));
            let whole = answered && !change.awaits_slice() && !change.awaits_probe();
            let settled = seconds(change.last_news, now)
                >= if whole {
                    SETTLE_SECONDS
                } else {
                    PATIENCE_SECONDS
                };
            let running = self
                .pods
                .get(&change.pod.uid)
                .is_some_and(|pod| pod.running);
            let over = settled && !(change.deleted.is_some() && running);
            if over || settled && printed.is_none() {
                let account = Account::new(&change, &self.nodes, over, printed.as_ref());
                printed = Some(account.clone());
                lines.push(Line::Change(account.into()));
            }
            self.open.extend((!over).then_some((change, printed)));
        }
        let steps = self.open.iter().flat_map(|(change, _)| &change.steps);
        let (versions, addresses): (Vec<_>, Vec<_>) = steps.map(|s| (&s.version, &s.ip)).unzip();
        self.nodes.forget(now, &versions, &addresses);
        lines
    }

    /// All that is still open, with the hops that have not come shown as unknown.
    pub fn finish(mut self) -> Vec<Line> {
        let mut lines = self.take_notices();
        for (change, printed) in &self.open {
            let account = Account::new(change, &self.nodes, true, printed.as_ref());
            lines.push(Line::Change(account.into()));
        }
        lines
    }

    fn take_notices(&mut self) -> Vec<Line> {
        self.notices.drain(..).map(Line::Notice).collect()
    }

    /// Nodes that say the same within one tick share a line.
    fn notify(&mut self, node: Option<String>, message: String) {
        let what = Remark::from(message);
        match self.notices.iter_mut().find(|notice| notice.what == what) {
            Some(notice) => notice.nodes.extend(node),
            None => self.notices.push(Group {
                what,
                nodes: Vec::from_iter(node),
            }),
        }
    }
}

fn identify(endpoint: &Endpoint) -> Identity {
    let pod = endpoint.pod.clone().map(|pod| (pod.name, pod.uid));
    let (name, uid) = pod.unwrap_or_else(|| (endpoint.ip.to_string(), endpoint.ip.to_string()));
    let (node, addresses) = (endpoint.node.clone(), vec![endpoint.ip]);
    Identity {
        name,
        uid,
        node,
        addresses,
    }
}
