//! The sentences and rows that the summary and the page share.

use std::cmp::Reverse;

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::drill::{Outcome, Traffic};

use super::format::{Ending, Failure, Listing, Pod, Receipt, Tally};
use super::words::{ending, hook, outcome, title, traffic};
use crate::clock::seconds;
use crate::summary::{Spread, count, duration, names};

pub const TALLY_HEADER: [&str; 9] = [
    "Traffic",
    "Sent",
    "Tied to a pod",
    "Accepted",
    "Retried",
    "Resets",
    "Refusals",
    "Timeouts",
    "Errors",
];

pub const DIRECT: &str = "Direct requests go around the Service. They are a lower-layer check only, and no part of the verdict.";

pub const RETIRED_HEADER: [&str; 8] = [
    "Retired pod",
    "Deleted",
    "Slice",
    "Last node",
    "Signal",
    "Exit",
    "Accepted",
    "Failed",
];

impl Receipt {
    /// What follows the verdict.
    pub(super) fn headline(&self) -> String {
        let tallies = self.traffic.iter();
        let counted = tallies.filter(|tally| tally.traffic != Traffic::Direct);
        let sent = count(counted.map(|tally| tally.sent).sum(), "request");
        let failures = self.failures.iter();
        let failed = failures.filter(|f| f.operation.counts_as_failure()).count();
        let deployment = format!("{}/{}", self.subject.namespace, self.subject.deployment);
        if self.inconclusive {
            return format!("none of {sent} is known to have reached {deployment}");
        }
        let unfinished = match self.rollout.ending {
            Ending::Completed => "",
            _ => ", and the rollout was not seen to complete",
        };
        let forced = match self.forced_pods().len() {
            0 => String::new(),
            forced => format!(", with {}", count(forced, "forced exit")),
        };
        format!("{deployment} dropped {failed} of {sent}{forced}{unfinished}")
    }

    fn forced_pods(&self) -> Vec<&String> {
        let pods = self.pods.iter();
        let forced = pods.filter(|pod| pod.exits.iter().any(|exit| exit.forced));
        forced.map(|pod| &pod.name).collect()
    }

    pub(super) fn verdict(&self) -> &'static str {
        match (self.passed, self.inconclusive) {
            (true, _) => "PASSED",
            (false, true) => "INCONCLUSIVE",
            (false, false) => "FAILED",
        }
    }

    /// Since the rollout began.
    pub(super) fn moment(&self, at: Timestamp) -> String {
        format!("{:+.3} s", seconds(self.rollout.began, at))
    }

    pub(super) fn results(&self) -> Vec<(&'static str, String)> {
        let rollout = &self.rollout;
        let safely = match rollout.stopped_safely {
            Some(true) => "yes: at rest, with pods that are ready and answer",
            Some(false) => "NO: at the end, no pod was ready or requests still failed",
            None => "unknown: it was not watched until it came to rest",
        };
        let forced = match &self.forced_pods()[..] {
            [] => "none".to_owned(),
            pods => names(pods),
        };
        let outages = self.recoveries.iter().map(|r| seconds(r.lost, r.recovered));
        let recoveries = Spread::of(outages).map_or("none".to_owned(), |spread| {
            let number = count(spread.samples, "reconnection");
            format!("{number}, the slowest in {}", duration(spread.max_seconds))
        });
        let end = format!("{}: {}", ending(rollout.ending), rollout.detail);
        let fewest = format!("{} of {}", rollout.fewest_ready, self.subject.replicas);
        let mut rows = vec![
            ("Rollout", end),
            ("Stopped safely", safely.to_owned()),
            ("Fewest pods ready", fewest),
            ("Forced exits", forced),
            ("Recoveries", recoveries),
        ];
        if let Some(saved) = self.saved_by_failover {
            rows.push(("Saved by failover", count(saved, "request")));
        }
        rows
    }

    pub(super) fn circumstances(&self) -> Vec<(&'static str, String)> {
        let subject = &self.subject;
        let settings = &self.settings;
        let through = settings.url.clone().unwrap_or(format!(
            "the Service {}, port {}, path {}",
            subject.service, subject.port, settings.path
        ));
        let slow = settings.slow_path.as_ref();
        let slow = slow.map_or(String::new(), |path| format!(", slow requests for {path}"));
        let connections = settings.persistent_connections as usize;
        let connections = count(connections, "persistent connection");
        let concurrency = format!(
            "{} short requests a second, {connections}{slow}; {} under way at most",
            settings.rate, self.peak_concurrency,
        );
        let mut harder = Vec::new();
        if settings.reduced_capacity {
            harder.push("no surge".to_owned());
        }
        if let Some(lag) = settings.slow_routing_seconds {
            harder.push(format!("routing {} late", duration(lag)));
        }
        let images = subject.containers.iter().map(|c| &c.image).join(", ");
        let containers = subject.containers.iter();
        let hooks = containers.map(|c| format!("{}: {}", c.name, hook(c)));
        let hooks = hooks.format(", ");
        let shutdown = format!("grace period {} s; {hooks}", subject.grace_seconds);
        let agents = self.versions.agents.join(", ");
        let versions = format!(
            "Sluice {agents}, plugin {}, Kubernetes {}",
            self.versions.plugin, self.versions.kubernetes
        );
        let mut rows = vec![
            (
                "Through",
                format!("{through}, from {}", settings.client_node),
            ),
            ("Concurrency", concurrency),
            ("Image", images),
            ("Shutdown", shutdown),
            ("Strategy", subject.strategy.clone()),
            ("Harder conditions", harder.join(", ")),
            ("Versions", versions),
            ("Drill", format!("{}, at {:.0}", self.drill, self.started)),
        ];
        rows.retain(|(_, value)| !value.is_empty());
        rows
    }

    /// By title, the most frequent first, and direct requests last.
    pub(super) fn causes(&self) -> Vec<(String, Vec<&Failure>)> {
        let groups = self.failures.iter().into_group_map_by(|one| title(one));
        let rank = |(title, all): &(String, Vec<&Failure>)| {
            let is_direct = !all[0].operation.counts_as_failure();
            (is_direct, Reverse(all.len()), title.clone())
        };
        groups.into_iter().sorted_by_key(rank).collect()
    }

    /// `#12 short, refused at +1.200 s on web-1: Connection refused`
    pub(super) fn describe(&self, failure: &Failure) -> String {
        let operation = &failure.operation;
        let uid = operation.pod.as_ref();
        let pod = self.pods.iter().find(|pod| Some(&pod.uid) == uid);
        let status = operation.status.map(|status| format!("status {status}"));
        format!(
            "#{} {}, {} at {} on {}: {}",
            operation.id,
            traffic(operation.traffic),
            outcome(operation.outcome),
            self.moment(operation.ended),
            pod.map_or("an unknown pod", |pod| &pod.name),
            failure.error.clone().or(status).unwrap_or_default(),
        )
    }

    /// For each deleted pod. The times after the deletion count from it.
    pub(super) fn retired_rows(&self) -> Vec<Vec<String>> {
        let retired = self.pods.iter().filter_map(|pod| Some((pod.deleted?, pod)));
        let retired = retired.filter(|(deleted, _)| *deleted >= self.started);
        let retired = retired.sorted_by_key(|(deleted, _)| *deleted);
        retired.map(|(at, pod)| self.retired_row(at, pod)).collect()
    }

    fn retired_row(&self, deleted: Timestamp, pod: &Pod) -> Vec<String> {
        let after = |at| duration(seconds(deleted, at));
        let is_ready = |listing: &Listing| listing.conditions.is_some_and(|c| c.ready);
        let last_ready = pod.listings.iter().rposition(is_ready);
        let withdrawal = last_ready.and_then(|index| pod.listings.get(index + 1));
        let departures = pod.routing.iter().filter(|routing| !routing.routed);
        let last_departure = departures.map(|routing| routing.at.latest).max();
        let exit = pod.exits.iter().max_by_key(|e| (e.forced, e.at.latest));
        let exit = exit.map(|exit| {
            let span = format!("{} to {}", after(exit.at.earliest), after(exit.at.latest));
            let forced = if exit.forced { ", FORCED" } else { "" };
            format!("{span}, code {}{forced}", exit.code)
        });
        let own = self.operations.iter().filter(|o| o.was_routed_to(&pod.uid));
        let accepted = own.clone().filter(|o| o.outcome == Outcome::Accepted);
        let failed = own.filter(|o| o.outcome.is_failure());
        let all = self
            .operations
            .iter()
            .filter(|o| o.traffic != Traffic::Direct);
        let has_untied = all
            .clone()
            .any(|o| o.outcome == Outcome::Accepted && o.pod.is_none());
        let is_none_tied = all.clone().all(|o| o.pod.is_none());
        let accepted = match accepted.count() {
            0 if has_untied => None,
            count if has_untied => Some(format!("at least {count}")),
            count => Some(count.to_string()),
        };
        let is_failed_unknown = is_none_tied && all.clone().any(|o| o.outcome.is_failure());
        let failed = (!is_failed_unknown).then(|| failed.count().to_string());
        let or_unknown = |time: Option<String>| time.unwrap_or("unknown".to_owned());
        vec![
            pod.name.clone(),
            self.moment(deleted),
            or_unknown(withdrawal.map(|listing| after(listing.at))),
            or_unknown(last_departure.map(after)),
            or_unknown(pod.signal.map(|at| format!("by {}", after(at.latest)))),
            or_unknown(exit),
            or_unknown(accepted),
            or_unknown(failed),
        ]
    }
}

impl Tally {
    pub(super) fn cells(&self) -> Vec<String> {
        let numbers = [
            self.sent,
            self.tied_to_a_pod,
            self.accepted,
            self.retried,
            self.resets,
            self.refusals,
            self.timeouts,
            self.errors,
        ];
        let mut cells = vec![traffic(self.traffic).to_owned()];
        cells.extend(numbers.map(|number| number.to_string()));
        cells
    }
}
