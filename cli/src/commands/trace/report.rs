//! What `trace` prints.

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::change::{Change, Direction};
use super::deliveries::Deliveries;
use super::exit::{self, Finding, Order};
use super::hops::{self, Hop, Kind};
use crate::bypass;
use crate::clock::{Offset, seconds};
use crate::cluster::pod::{Identity, Probe};
use crate::history::History;
use crate::summary::{Group, Remark, count, duration, estimate, remarks};
use crate::terminal::{Page, Report, Span, Tone};

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Line {
    /// Whatever happens after this is traced.
    Start {
        service: String,
        nodes: Vec<NodeClock>,
        caveats: Vec<String>,
    },
    Notice(Group<Remark>),
    Change(Box<Account>),
    End(Totals),
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeClock {
    node: String,
    clock_offset_seconds: Option<f64>,
    clock_uncertainty_seconds: Option<f64>,
    error: Option<String>,
}

impl NodeClock {
    pub fn new((node, offset): &(String, Result<Offset, String>)) -> Self {
        let known = offset.as_ref().ok();
        Self {
            node: node.clone(),
            clock_offset_seconds: known.map(|offset| offset.seconds()),
            clock_uncertainty_seconds: known.map(|offset| offset.uncertainty()),
            error: offset.clone().err(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    Ready,
    Unready,
    Exited,
    Deleted,
    /// Only a slice was seen to change.
    Listed,
    Unlisted,
}

/// A change, as far as it has come.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    number: usize,
    pod: Identity,
    pub cause: Cause,
    /// If not, its containers still run, and it will be printed again.
    pub over: bool,
    began: Timestamp,
    late: bool,
    pub hops: Vec<Hop>,
    /// The one that has made the pod unready.
    probe: Option<Probe>,
    failures_seen: usize,
    #[serde(skip)]
    deployment: Option<String>,
    pub exits: Vec<Finding>,
    /// The hops that the text has shown before.
    #[serde(skip)]
    printed: Option<Vec<Hop>>,
}

impl Account {
    pub fn new(
        change: &Change,
        history: &History,
        deliveries: &Deliveries,
        over: bool,
        printed: Option<&Self>,
    ) -> Self {
        let hops = hops::hops(change, history, deliveries, over);
        let observed = hops.iter().find_map(|hop| hop.at);
        let began = printed.map(|p| p.began).or(observed);
        let exits = change.exits.iter().filter(|_| over);
        Self {
            number: change.number,
            pod: change.pod.clone(),
            cause: match change.direction {
                Direction::In if change.condition.is_some() => Cause::Ready,
                Direction::In => Cause::Listed,
                Direction::Out if change.deleted.is_some() => Cause::Deleted,
                Direction::Out if !change.exits.is_empty() => Cause::Exited,
                Direction::Out if change.condition.is_some() => Cause::Unready,
                Direction::Out => Cause::Unlisted,
            },
            over,
            began: began.unwrap_or(change.last_news),
            late: change.late,
            hops,
            probe: change.probe.clone().filter(|_| change.deleted.is_none()),
            failures_seen: change.failures.len(),
            deployment: change.deployment.clone(),
            exits: exits
                .map(|exit| exit::judge(change, history, deliveries, exit))
                .collect(),
            printed: printed.map(|printed| printed.hops.clone()),
        }
    }

    fn worst(&self) -> Option<Order> {
        self.exits.iter().map(|finding| finding.order).max()
    }

    /// Kubelets often send no Event, and that casts no doubt on the routing.
    fn is_unconfirmed(&self) -> bool {
        let vital = |hop: &&Hop| matches!(hop.kind, Kind::Slice | Kind::Commit | Kind::Exit);
        self.worst() > Some(Order::UnroutedFirst)
            || self.hops.iter().filter(vital).any(|hop| hop.at.is_none())
    }

    fn row(&self, hop: &Hop) -> Vec<Span> {
        let since = hop.at.map(|at| seconds(self.began, at));
        let at = match (since, hop.uncertainty_seconds) {
            (None, _) => Tone::Warning.on("unknown"),
            (Some(at), None) => duration(at).into(),
            (Some(at), Some(uncertainty)) => estimate(at, uncertainty).into(),
        };
        let took = hop.took_seconds.map_or("-".to_owned(), duration);
        vec![
            at,
            took.into(),
            Span::from(&hop.actor),
            Span::from(&hop.what),
        ]
    }

    fn add_to(&self, page: &mut Page) {
        let Identity { name, uid, .. } = &self.pod;
        let number = self.number;
        let happened = match self.cause {
            Cause::Ready => "turned ready",
            Cause::Unready => "turned unready",
            Cause::Exited => "lost a container",
            Cause::Deleted => "was deleted",
            Cause::Listed => "entered the slices",
            Cause::Unlisted => "left the slices",
        };
        let time = self.began.strftime("%H:%M:%S%.3f UTC");
        let again = self.printed.as_ref().map_or("", |_| ", continued");
        page.line("");
        page.line(Tone::Strong.on(format!("#{number} {name} {happened} at {time}{again}")));
        let addresses = self.pod.addresses.iter().join(" and ");
        let node = self.pod.node.as_deref().unwrap_or("no node");
        page.line(Tone::Faint.on(format!("UID {uid}, {addresses} on {node}")));
        let is_new = |hop: &&Hop| hop.in_text && !self.printed.iter().flatten().contains(hop);
        let rows = self.hops.iter().filter(is_new).map(|hop| self.row(hop));
        page.table(&["AT", "TOOK", "ACTOR", "HOP"], rows);
        if let Some(probe) = &self.probe {
            let seen = match i32::try_from(self.failures_seen) {
                Ok(0) => "",
                Ok(seen) if seen < probe.failure_threshold => {
                    " Fewer failures were seen, so the first may have been earlier."
                }
                _ => " The fault began up to a period before the first failure.",
            };
            page.line(format!("The probe has {probe}.{seen}"));
        }
        if self.late {
            let note = "A watch was interrupted, so the API's hops may have been seen late.";
            page.line(Tone::Warning.on(note));
        }
        if !self.over {
            page.line(Tone::Faint.on("No exit has been reported yet."));
        }
        for finding in &self.exits {
            page.line(match finding.order {
                Order::AlreadyUnlisted => Tone::Plain.on(finding),
                Order::UnroutedFirst => Tone::Good.on(finding),
                Order::TooCloseToCall | Order::Unknown => Tone::Warning.on(finding),
                Order::ExitedWhileRouted => Tone::Bad.on(finding),
            });
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    pub changes: usize,
    /// Changes in which a container exited while routed.
    pub flagged: usize,
    /// Other changes in which a slice, a node or an exit was not seen, or the order is in doubt.
    pub unconfirmed: usize,
    #[serde(skip)]
    deleted: usize,
    #[serde(skip)]
    turned_ready: usize,
    /// That of the last pod that was deleted.
    #[serde(skip)]
    deployment: Option<String>,
}

impl Totals {
    pub fn add(&mut self, line: &Line) {
        if let Line::Change(account) = line
            && account.over
        {
            let flagged = account.worst() == Some(Order::ExitedWhileRouted);
            self.changes += 1;
            self.flagged += usize::from(flagged);
            self.unconfirmed += usize::from(!flagged && account.is_unconfirmed());
            self.turned_ready += usize::from(account.cause == Cause::Ready);
            if account.cause == Cause::Deleted {
                self.deleted += 1;
                self.deployment.clone_from(&account.deployment);
            }
        }
    }

    fn add_to(&self, page: &mut Page) {
        let changes = count(self.changes, "change");
        page.line("");
        page.line(format!(
            "{changes}: {} with an exit while routed, {} unconfirmed.",
            self.flagged, self.unconfirmed
        ));
        if self.deleted == 0 {
            return;
        }
        page.line(format!(
            "Pods deleted: {}. Pods that turned ready: {}.",
            self.deleted, self.turned_ready
        ));
        if let Some(name) = &self.deployment {
            page.line(format!(
                "A trace sees no requests. `kubectl sluice drill deploy/{name}` says which a rollout drops, and what to change."
            ));
        }
    }
}

impl Report for Line {
    fn add_to(&self, page: &mut Page) {
        match self {
            Self::Start {
                service,
                nodes,
                caveats,
            } => {
                let known = nodes.iter().filter_map(|n| n.clock_uncertainty_seconds);
                let followed = known.clone().count();
                let all = count(nodes.len(), "node");
                let clocks = known.reduce(f64::max).map(duration);
                let clocks = clocks.map(|worst| format!(", whose clocks are known to ± {worst}"));
                let clocks = clocks.unwrap_or_default();
                page.line(format!("Tracing {service} on {followed} of {all}{clocks}."));
                let errors = nodes
                    .iter()
                    .filter_map(|n| Some((&*n.node, n.error.as_ref()?)));
                page.list(Tone::Bad.on("Not followed:"), &remarks(errors));
                bypass::add_to(page, caveats);
            }
            Self::Notice(notice) if notice.nodes.is_empty() => {
                page.line(Tone::Warning.on(&notice.what.message))
            }
            Self::Notice(notice) => page.line(Tone::Warning.on(notice)),
            Self::Change(account) => account.add_to(page),
            Self::End(totals) => totals.add_to(page),
        }
    }
}
