//! Whether a container exited while some node still sent to it.

use std::fmt;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::Reason;

use super::change::Change;
use super::deliveries::Deliveries;
use crate::clock::{Window, seconds};
use crate::cluster::pod::Exit;
use crate::cluster::slice::State;
use crate::history::{History, Move};
use crate::summary::{duration, names};

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// The slices had given it up before this change.
    AlreadyUnlisted,
    UnroutedFirst,
    TooCloseToCall,
    Unknown,
    ExitedWhileRouted,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    container: String,
    pub order: Order,
    /// Those that decide the order. None are named if all is well, or if the slices are at fault.
    pub nodes: Vec<String>,
    /// The least time by which the exit and the last node's commit are apart.
    margin_seconds: Option<f64>,
}

/// The kubelet's stamp has whole seconds, by its node's clock. `None` if that cannot be translated.
pub fn window(
    change: &Change,
    history: &History,
    (seen, exit): &(Timestamp, Exit),
) -> Option<Window> {
    let offset = history.offset(change.pod.node.as_ref()?)?;
    exit.window(offset, *seen)
}

pub fn judge(
    change: &Change,
    history: &History,
    deliveries: &Deliveries,
    reported @ (seen, exit): &(Timestamp, Exit),
) -> Finding {
    let finding = |order, nodes, margin_seconds| Finding {
        container: exit.container.clone(),
        order,
        nodes,
        margin_seconds,
    };
    if change.lists_as(State::Ready) {
        return finding(Order::ExitedWhileRouted, Vec::new(), None);
    }
    if change.lists_as(State::Draining) {
        return finding(Order::Unknown, Vec::new(), None);
    }
    if change.steps.is_empty() {
        return finding(Order::AlreadyUnlisted, Vec::new(), None);
    }
    let known = window(change, history, reported);
    let exited = known.unwrap_or(Window {
        earliest: Timestamp::MIN,
        latest: *seen,
    });
    // If the pod was Ready until the exit was reported, whatever followed from its not being so
    // came after the exit. That needs no clocks.
    let was_ready = change.condition.is_some_and(|unready| *seen <= unready);
    let follows = |departure: &Move| {
        let reasons = [Reason::NotReady, Reason::Stopped, Reason::Removed];
        let caused = was_ready && reasons.contains(&departure.reason);
        departure.at.earliest > exited.latest || caused && departure.at.latest >= exited.earliest
    };
    let departures = change.states.keys().flat_map(|&ip| history.departures(ip));
    let departures = departures.into_grouping_map_by(|departure| &departure.node);
    let departures = departures.max_by_key(|_, departure| departure.at.latest);
    let last_steps = change.steps.iter().rev().unique_by(|step| step.ip);
    let versions = last_steps.map(|step| &step.version).collect_vec();
    let orders = history.nodes.iter().map(|(name, node)| {
        let confirmed = versions.iter().all(|v| deliveries.has_applied(v, name));
        let order = match departures.get(name) {
            Some(departure) if follows(departure) => Order::ExitedWhileRouted,
            _ if !confirmed || node.gap.is_some_and(|gap| gap >= exited.earliest) => Order::Unknown,
            Some(departure) if departure.at.latest >= exited.earliest => Order::TooCloseToCall,
            _ => Order::UnroutedFirst,
        };
        (order, name.clone())
    });
    let worst = orders.max_set_by_key(|(order, _)| *order);
    let (orders, names): (Vec<_>, Vec<_>) = worst.into_iter().unzip();
    let deciding = names.iter().filter_map(|name| departures.get(name));
    let last = deciding.max_by_key(|departure| departure.at.latest);
    match orders.first().copied().unwrap_or(Order::Unknown) {
        order @ Order::UnroutedFirst => {
            let both = last.zip(known);
            let margin = both.map(|(last, exited)| seconds(last.at.latest, exited.earliest));
            finding(order, Vec::new(), margin)
        }
        order @ Order::ExitedWhileRouted => {
            let margin = last.map(|last| seconds(exited.latest, last.at.earliest));
            finding(order, names, margin.filter(|&margin| margin > 0.0))
        }
        order => finding(order, names, None),
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let container = &self.container;
        let nodes = names(&self.nodes);
        let may_have = format!("{container} may have exited while {nodes} still sent to it");
        f.write_str(&match self.order {
            Order::AlreadyUnlisted => format!("The slices had given the pod up before this change, in which {container} exited"),
            Order::UnroutedFirst => format!("Every node had stopped sending to the pod before {container} exited"),
            Order::TooCloseToCall => format!("Too close to call: {may_have}"),
            Order::Unknown if nodes.is_empty() => format!("Unknown: {container} has exited, and the slices still offer the pod as a fallback"),
            Order::Unknown => format!("Unknown: {may_have}"),
            Order::ExitedWhileRouted if nodes.is_empty() => format!("EXITED WHILE ROUTED: {container} has exited, and the slices still list the pod as ready"),
            Order::ExitedWhileRouted => format!("EXITED WHILE ROUTED: {container} exited while {nodes} still sent to it"),
        })?;
        match self.margin_seconds {
            Some(margin) => write!(f, ", by at least {}.", duration(margin)),
            None => write!(f, "."),
        }
    }
}
