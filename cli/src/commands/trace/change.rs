//! What has been seen in the API of one pod entering or leaving the Service.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;

use super::probes::Failure;
use crate::cluster::pod::{Exit, Identity, Probe};
use crate::cluster::slice::{Conditions, State};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direction {
    #[default]
    In,
    Out,
}

/// A slice's `namespace/name` and resource version, by which the journals name it too.
pub type Version = (String, String);

/// A write to a slice that changed whether the pod may be used.
#[derive(Clone, Debug)]
pub struct Step {
    pub at: Timestamp,
    pub version: Version,
    pub manager: Option<String>,
    pub ip: IpAddr,
    /// `None` if it was removed.
    pub conditions: Option<Conditions>,
}

impl Step {
    pub fn state(&self) -> State {
        State::of(self.conditions)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Change {
    pub number: usize,
    pub pod: Identity,
    /// Whether the pod itself is watched. If not, only its slices tell of it.
    pub watched: bool,
    pub direction: Direction,
    /// The failures in a row that have made it unready, as far as they were seen.
    pub failures: Vec<Failure>,
    pub probe: Option<Probe>,
    /// The node controller has set its Ready condition.
    pub is_overruled: bool,
    pub deployment: Option<String>,
    pub deleted: Option<Timestamp>,
    /// When the Ready condition changed.
    pub condition: Option<Timestamp>,
    pub exits: Vec<(Timestamp, Exit)>,
    pub gone: Option<Timestamp>,
    pub steps: Vec<Step>,
    /// How the slices list each of its addresses, after the steps.
    pub states: BTreeMap<IpAddr, State>,
    pub last_news: Timestamp,
    /// A watch was interrupted, so the API's hops may have been seen late.
    pub late: bool,
}

impl Change {
    pub fn has_pod_news(&self) -> bool {
        self.deleted.or(self.condition).or(self.gone).is_some() || !self.exits.is_empty()
    }

    pub fn lists_as(&self, state: State) -> bool {
        self.states.values().any(|&listed| listed == state)
    }

    /// Whether the pod has turned unready, and nothing seen so far says why.
    pub fn awaits_probe(&self) -> bool {
        let ending = self.deleted.or(self.gone).is_some() || !self.exits.is_empty();
        let unready = self.direction == Direction::Out && self.condition.is_some();
        unready && !ending && !self.is_overruled && self.failures.is_empty()
    }

    /// When what led to one of its steps was seen. On another watch, that can be a little later.
    pub fn cause_of(&self, index: usize) -> Option<Timestamp> {
        let step = &self.steps[index];
        let is_first = self.steps[..index].iter().all(|it| it.ip != step.ip);
        let stopped = self.condition.or(self.gone);
        match step.conditions {
            Some(conditions) if conditions.terminating && conditions.serving => self.deleted,
            _ if is_first => stopped.into_iter().chain(self.deleted).min(),
            _ => stopped,
        }
    }

    /// Whether the slices have yet to follow what the pod did.
    pub fn awaits_slice(&self) -> bool {
        let stopped = self.condition.or(self.gone).is_some() || !self.exits.is_empty();
        match self.direction {
            _ if !self.has_pod_news() => false,
            Direction::In => self.steps.is_empty(),
            Direction::Out => {
                self.lists_as(State::Ready) || stopped && self.lists_as(State::Draining)
            }
        }
    }
}
