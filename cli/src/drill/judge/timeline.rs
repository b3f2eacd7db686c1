//! The history of a drill's pods, and what it means for the Deployment.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use sluice_proto::admin::Port;
use sluice_proto::drill::Outcome;

use crate::clock::{Window, seconds};
use crate::cluster::pod::Pod;
use crate::cluster::slice::Slice;
use crate::cluster::watch::{ServiceUpdate, Update};
use crate::drill::receipt::format::{Operation, Role, Subject};
use crate::fleet::journal::News;
use crate::history::{Exit, History, Life};

/// The exit code after SIGKILL.
const KILLED: i32 = 137;

/// The kubelet counts the grace period in whole seconds.
const GRACE_ROUNDING: f64 = 2.0;

#[derive(Debug)]
pub struct Timeline {
    pub history: History,
    pub subject: Subject,
    port: Port,
    /// By UID.
    roles: HashMap<String, Role>,
    /// By UID: when the kubelet said that it was stopping the serving container.
    stopping: HashMap<String, Timestamp>,
    /// The addresses that each node has suspended at some time.
    suspended: HashSet<(String, IpAddr)>,
    pub caveats: BTreeSet<String>,
    pub last_change: Timestamp,
}

impl Timeline {
    pub fn new(subject: Subject, port: Port, now: Timestamp) -> Self {
        Self {
            history: History::new(vec![port.clone()]),
            subject,
            port,
            roles: HashMap::new(),
            stopping: HashMap::new(),
            suspended: HashSet::new(),
            caveats: BTreeSet::new(),
            last_change: now,
        }
    }

    pub fn begin_with(&mut self, at: Timestamp, pod: Pod, role: Role) {
        self.roles.insert(pod.id.uid.clone(), role);
        self.history.begin_with(at, pod);
    }

    /// Events are those with the reason `Killing`, of the serving container.
    pub fn see(&mut self, at: Timestamp, update: ServiceUpdate, role: impl Fn(&Pod) -> Role) {
        use ServiceUpdate::{Event, Pod, Slice};
        if let Pod(Update::Put(pod) | Update::Deleted(pod)) = &update {
            self.roles.insert(pod.id.uid.clone(), role(pod));
        }
        match update {
            Event { uid, message } => {
                // A failed probe has an Event of the same reason, with other words.
                if message.starts_with("Stopping container") {
                    self.stopping.entry(uid).or_insert(at);
                }
                return;
            }
            Pod(Update::Put(pod)) => drop(self.history.put_pod(at, pod)),
            Pod(Update::Deleted(pod)) => drop(self.history.delete_pod(at, pod)),
            Slice(Update::Put(slice)) => self.put_slice(at, slice),
            Slice(Update::Deleted(mut slice)) => {
                slice.endpoints.clear();
                self.put_slice(at, slice);
            }
            Pod(Update::Interrupted(why)) | Slice(Update::Interrupted(why)) => {
                let caveat = format!("a watch broke, so some times may be late: {why}");
                self.caveats.insert(caveat);
            }
            Pod(Update::Resumed) | Slice(Update::Resumed) => {}
        }
        self.last_change = self.last_change.max(at);
    }

    /// Only pods count.
    pub fn put_slice(&mut self, at: Timestamp, mut slice: Slice) {
        slice.endpoints.retain(|endpoint| endpoint.pod.is_some());
        self.history.put_slice(at, slice);
    }

    pub fn hear(&mut self, now: Timestamp, node: &str, news: &News) {
        if let News::Entry(entry, _) = news {
            self.last_change = now;
            if let Some(suspension) = entry.suspension.as_ref().filter(|it| !it.observed) {
                self.suspended
                    .insert((node.to_owned(), suspension.address.ip()));
            }
        }
        self.history.hear(now, node, news);
    }

    pub fn has_suspended(&self, node: &str, ip: IpAddr) -> bool {
        self.suspended.contains(&(node.to_owned(), ip))
    }

    /// Once nothing more will be seen.
    pub fn finish(&mut self, operations: &[Operation]) {
        let is_old = |pod: &Life| self.roles.get(&pod.id.uid) == Some(&Role::Old);
        self.history.assign_moves(is_old);

        // The kubelet's stamp leaves a second open. A process that accepted a request in it still ran.
        let serving = self.subject.serving();
        let accepted = operations.iter().filter(|o| o.outcome == Outcome::Accepted);
        let starts = accepted.filter_map(|o| Some((o.pod.as_ref()?, o.started)));
        let last_alive = starts.into_grouping_map().max();
        for pod in &mut self.history.pods {
            let Some(&alive) = last_alive.get(&pod.id.uid) else {
                continue;
            };
            for exit in &mut pod.exits {
                if exit.status.container == serving {
                    exit.at.narrow(alive);
                }
            }
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Life> + Clone {
        self.history.pods.iter()
    }

    pub fn old_pods(&self) -> impl Iterator<Item = &Life> {
        self.pods().filter(|pod| self.role(pod) == Role::Old)
    }

    /// Those of the Deployment.
    pub fn own_pods(&self) -> impl Iterator<Item = &Life> {
        self.pods().filter(|pod| self.role(pod) != Role::Other)
    }

    pub fn role(&self, pod: &Life) -> Role {
        self.roles.get(&pod.id.uid).copied().unwrap_or(Role::Other)
    }

    /// Whether none of the Deployment's pods is terminating.
    pub fn is_at_rest(&self) -> bool {
        self.own_pods()
            .all(|pod| pod.deleted.is_none() || pod.gone.is_some())
    }

    /// The nodes of which some moves may be unknown, and why.
    pub fn unseen(&self) -> impl Iterator<Item = (&str, &str)> {
        let nodes = self.history.nodes.iter();
        nodes.filter_map(|(name, node)| Some((name.as_str(), node.doubt.as_deref()?)))
    }

    /// Where the pods listen that are ready and not deleted.
    pub fn targets(&self) -> Vec<SocketAddr> {
        let staying = || self.pods().filter(|pod| pod.deleted.is_none());
        let targets = self.history.slices.values().flat_map(Slice::targets);
        let targets = targets.filter(|(port, _, endpoint)| {
            let stays = staying().any(|pod| endpoint.is_pod(&pod.id.uid));
            **port == self.port && endpoint.conditions.ready && stays
        });
        targets.map(|(_, address, _)| address).sorted().collect()
    }

    /// When the serving container was told to stop, where that can be known.
    pub fn signal(&self, pod: &Life) -> Option<Window> {
        let deleted = self.own_deletion(pod)?;
        let stopping = *self.stopping.get(&pod.id.uid)?;
        let sleep = self.subject.containers.first()?.pre_stop_seconds?;
        let sleep = SignedDuration::from_secs(sleep.min(self.subject.grace_seconds).into());
        Some(Window {
            earliest: deleted.min(stopping) + sleep,
            latest: deleted.max(stopping) + sleep,
        })
    }

    /// Whether the container was killed at the end of the grace period.
    pub fn is_forced(&self, pod: &Life, exit: &Exit) -> bool {
        self.own_deletion(pod).is_some_and(|deleted| {
            let lasted = seconds(deleted, exit.at.latest) + GRACE_ROUNDING;
            exit.status.code == KILLED && lasted >= self.subject.grace_seconds.into()
        })
    }

    pub fn has_forced_exit(&self) -> bool {
        self.pods()
            .any(|pod| pod.exits.iter().any(|exit| self.is_forced(pod, exit)))
    }

    /// The hooks and the grace period are known only for the Deployment's pods.
    fn own_deletion(&self, pod: &Life) -> Option<Timestamp> {
        pod.deleted.filter(|_| self.role(pod) != Role::Other)
    }
}
