//! Sorts what is seen into changes, and says when each is ready to print. It has no clock of its own.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};

use super::change::{Change, Direction, Step};
use super::deliveries::Deliveries;
use super::probes::Failures;
use super::report::{Account, Line};
use crate::clock::seconds;
use crate::cluster::event::is_of_readiness;
use crate::cluster::pod::{Identity, Obstacle, Pod};
use crate::cluster::service::Service;
use crate::cluster::slice::{Slice, State};
use crate::cluster::watch::{ServiceUpdate, Update};
use crate::fleet::journal::News;
use crate::history::{History, Transition};
use crate::summary::{Group, Remark};
use crate::suspensions;

/// How long to keep what no change refers to: the pod's side may be seen later.
const MEMORY: SignedDuration = SignedDuration::from_secs(120);
/// How long a change that looks whole stays open for what was overtaken.
const SETTLE_SECONDS: f64 = 1.0;
/// How long to wait for a hop before it is shown as unknown.
const PATIENCE_SECONDS: f64 = 10.0;

#[derive(Default)]
pub struct Timeline {
    namespace: String,
    history: History,
    deliveries: Deliveries,
    failures: Failures,
    /// Oldest first, each with what has been printed of it.
    open: Vec<(Change, Option<Account>)>,
    count: usize,
    /// Those without nodes are about the API.
    notices: Vec<Group<Remark>>,
    lost: HashSet<String>,
    broken_watches: usize,
    /// A resumed watch first catches up.
    catching_up_until: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Pod,
    Slice,
}

impl Timeline {
    pub fn new(
        now: Timestamp,
        service: &Service,
        pods: Vec<Pod>,
        slices: Vec<Slice>,
        nodes: impl Iterator<Item = (String, News)>,
    ) -> Self {
        let mut timeline = Self {
            namespace: service.namespace.clone(),
            history: History::new(service.port_ids()),
            ..Self::default()
        };
        for (node, news) in nodes {
            timeline.hear(now, node, news);
        }
        // The first line of the output has named the nodes that are out of reach.
        timeline.notices.clear();
        for pod in pods {
            timeline.history.begin_with(now, pod);
        }
        for slice in slices {
            timeline.history.put_slice(now, slice);
        }
        timeline
    }

    pub fn see(&mut self, at: Timestamp, update: ServiceUpdate) {
        use ServiceUpdate::{Event, Pod, Slice};
        match update {
            Pod(Update::Put(pod)) => {
                let id = pod.id.clone();
                for transition in self.history.put_pod(at, pod) {
                    self.see_transition(at, &id, transition);
                }
            }
            Pod(Update::Deleted(pod)) => self.see_removal(at, pod),
            Slice(Update::Put(slice)) => self.see_slice(at, slice),
            Slice(Update::Deleted(mut slice)) => {
                slice.endpoints.clear();
                self.see_slice(at, slice);
            }
            Event { uid, message } => self.see_probe(at, uid, message),
            Pod(Update::Interrupted(why)) | Slice(Update::Interrupted(why)) => {
                self.broken_watches += 1;
                self.notify(None, format!("a watch was interrupted: {why}"));
            }
            Pod(Update::Resumed) | Slice(Update::Resumed) => {
                self.broken_watches = self.broken_watches.saturating_sub(1);
                self.catching_up_until = Some(at + SignedDuration::from_secs_f64(SETTLE_SECONDS));
                self.notify(None, "a watch has resumed".to_owned());
            }
        }
    }

    pub fn hear(&mut self, now: Timestamp, node: String, news: News) {
        self.history.hear(now, &node, &news);
        match news {
            News::Entry(entry, offset) => match &entry.suspension {
                Some(suspension) => {
                    let at = offset.translate(entry.received).middle();
                    let owner = self.history.owner(suspension.address.ip(), at);
                    let pod = owner.map(|life| &*life.id.name);
                    self.notify(Some(node), suspensions::announce(suspension, pod, at));
                }
                None => self.deliveries.record(now, node, *entry, offset),
            },
            News::Gap(gap) => self.notify(Some(node), gap.to_string()),
            News::Following(_) => {
                if self.lost.remove(&node) {
                    self.notify(Some(node), "is followed from here on".to_owned());
                }
            }
            News::Lost(why) => {
                if self.lost.insert(node.clone()) {
                    self.notify(Some(node), format!("is out of reach: {why}"));
                }
            }
        }
    }

    fn see_transition(&mut self, at: Timestamp, pod: &Identity, transition: Transition) {
        let direction = match transition {
            Transition::Ready => Direction::In,
            _ => Direction::Out,
        };
        let status = self.status(&pod.uid).cloned().unwrap_or_default();
        let probe = match &status.obstacle {
            Some(Obstacle::Probe { container }) => status.readiness_probe(container),
            _ => None,
        };
        let is_overruled = status.obstacle == Some(Obstacle::NodeNotReady);
        let failures = match transition {
            Transition::Ready | Transition::Unready => self.failures.take(&pod.uid, probe, at),
            _ => Vec::new(),
        };
        let change = self.change(at, pod, direction, Source::Pod);
        change.deployment = change.deployment.take().or(status.deployment.clone());
        match transition {
            Transition::Deleted => change.deleted = Some(at),
            Transition::Exited(exit) => change.exits.push((at, exit)),
            Transition::Ready => change.condition = Some(at),
            Transition::Unready if is_overruled => {
                change.condition = Some(at);
                change.is_overruled = true;
            }
            Transition::Unready => {
                change.condition = Some(at);
                change.probe = probe.cloned();
                change.failures = failures;
            }
        }
    }

    fn see_removal(&mut self, at: Timestamp, pod: Pod) {
        let id = pod.id.clone();
        for transition in self.history.delete_pod(at, pod) {
            self.see_transition(at, &id, transition);
        }
        let is_listed = self.states(&id).values().any(|&s| s != State::Unusable);
        if is_listed || self.open.iter().any(|(change, _)| change.pod.uid == id.uid) {
            self.change(at, &id, Direction::Out, Source::Pod).gone = Some(at);
        }
        self.failures.forget(&id.uid);
    }

    fn see_probe(&mut self, at: Timestamp, uid: String, message: String) {
        if !is_of_readiness(&message) {
            return;
        }
        let is_watched = self.status(&uid).is_some();
        let mut changes = self.open.iter_mut().map(|(change, _)| change);
        match changes.rfind(|change| change.pod.uid == uid) {
            // The kubelet sends the Event and the status side by side, so either can come first.
            Some(change) if change.direction == Direction::Out && change.condition.is_some() => {
                change.failures.push((at, message));
            }
            _ if is_watched => self.failures.add(uid, (at, message)),
            _ => {}
        }
    }

    fn see_slice(&mut self, at: Timestamp, slice: Slice) {
        let name = format!("{}/{}", self.namespace, slice.name);
        let version = (name, slice.version.clone());
        let manager = slice.manager.clone();
        for relisting in self.history.put_slice(at, slice) {
            let step = Step {
                at,
                version: version.clone(),
                manager: manager.clone(),
                ip: relisting.ip,
                conditions: relisting.conditions,
            };
            let direction = match step.state() < relisting.before {
                true => Direction::In,
                false => Direction::Out,
            };
            let change = self.change(at, &relisting.pod, direction, Source::Slice);
            change.states.insert(step.ip, step.state());
            change.steps.push(step);
        }
    }

    fn status(&self, uid: &str) -> Option<&Pod> {
        self.history.pod(uid)?.status.as_ref()
    }

    fn states(&self, pod: &Identity) -> BTreeMap<IpAddr, State> {
        let life = self.history.pod(&pod.uid);
        let state = |ip| life.map_or(State::Unusable, |life| life.state(ip));
        pod.addresses.iter().map(|&ip| (ip, state(ip))).collect()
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
        let index = index.unwrap_or(self.open.len());
        let known = self.status(&pod.uid).map(|known| &known.id);
        let is_watched = source == Source::Pod || known.is_some();
        if index == self.open.len() {
            let pod = known.filter(|id| !id.addresses.is_empty()).unwrap_or(pod);
            let change = Change {
                number: self.count + 1,
                pod: pod.clone(),
                direction,
                states: self.states(pod),
                last_news: at,
                ..Change::default()
            };
            self.count = change.number;
            self.open.push((change, None));
        }
        let change = &mut self.open[index].0;
        change.watched |= is_watched;
        change.late |= self.broken_watches > 0 || Some(at) < self.catching_up_until;
        change.last_news = change.last_news.max(at);
        change
    }

    /// The notices, the changes that are over, and the first part of those that wait for an exit.
    /// No change is first printed before an earlier one.
    pub fn due(&mut self, now: Timestamp) -> Vec<Line> {
        let mut lines = self.take_notices();
        let mut is_earlier_unprinted = false;
        for (change, mut printed) in std::mem::take(&mut self.open) {
            let is_its_turn = printed.is_some() || !is_earlier_unprinted;
            let settled = is_its_turn && seconds(change.last_news, now) >= self.patience(&change);
            let running = self.status(&change.pod.uid).is_some_and(|pod| pod.running);
            let over = settled && !(change.deleted.is_some() && running);
            if over || settled && printed.is_none() {
                let account = self.account(&change, over, printed.as_ref());
                printed = Some(account.clone());
                lines.push(Line::Change(account.into()));
            }
            is_earlier_unprinted |= printed.is_none();
            if !over {
                self.open.push((change, printed));
            }
        }
        let steps = self.open.iter().flat_map(|(change, _)| &change.steps);
        let (versions, addresses): (Vec<_>, Vec<_>) = steps.map(|s| (&s.version, s.ip)).unzip();
        self.deliveries.forget(now - MEMORY, &versions);
        self.history.forget(now - MEMORY, &addresses);
        lines
    }

    /// For how many seconds a change stays open after its last news.
    fn patience(&self, change: &Change) -> f64 {
        let nodes = self.history.nodes.iter();
        let mut followed = nodes.filter(|(_, node)| node.offset.is_some());
        let answered = followed.all(|(node, _)| {
            let mut steps = change.steps.iter();
            steps.all(|step| self.deliveries.get(&step.version, node).is_some())
        });
        match answered && !change.awaits_slice() && !change.awaits_probe() {
            true => SETTLE_SECONDS,
            false => PATIENCE_SECONDS,
        }
    }

    fn account(&self, change: &Change, over: bool, printed: Option<&Account>) -> Account {
        Account::new(change, &self.history, &self.deliveries, over, printed)
    }

    /// All that is still open, with the hops that have not come shown as unknown.
    pub fn finish(mut self) -> Vec<Line> {
        let mut lines = self.take_notices();
        for (change, printed) in &self.open {
            let account = self.account(change, true, printed.as_ref());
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
