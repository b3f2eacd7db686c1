//! The sentences and rows that the summary and the page share.

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::drill::{Outcome, Traffic};

use super::format::{Ending, Failure, Lane, Receipt, Tally};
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
        let counted = self
            .traffic
            .iter()
            .filter(|tally| tally.traffic != Traffic::Direct);
        let sent = count(counted.map(|tally| tally.sent).sum(), "request");
        let failed = self
            .failures
            .iter()
            .filter(|f| f.operation.counts_as_failure())
            .count();
        let forced = self.pods.iter().filter(|lane| lane.was_forced()).count();
        let subject = &self.subject;
        if self.inconclusive {
            return format!(
                "none of {sent} is known to have reached {}/{}",
                subject.namespace, subject.deployment
            );
        }
        let unfinished = match self.rollout.ending {
            Ending::Completed => "",
            _ => ", and the rollout was not seen to complete",
        };
        let forced = match forced {
            0 => String::new(),
            forced => format!(", with {}", count(forced, "forced exit")),
        };
        format!(
            "{}/{} dropped {failed} of {sent}{forced}{unfinished}",
            subject.namespace, subject.deployment
        )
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
        let forced = self.pods.iter().filter(|lane| lane.was_forced());
        let forced = forced.map(|lane| &lane.pod.name).collect_vec();
        let outages = self
            .recoveries
            .iter()
            .map(|one| seconds(one.lost, one.recovered));
        let recoveries = Spread::of(outages).map(|spread| {
            let longest = duration(spread.max_seconds);
            format!(
                "{}, the slowest in {longest}",
                count(spread.samples, "reconnection")
            )
        });
        let none = || "none".to_owned();
        vec![
            (
                "Rollout",
                format!("{}: {}", ending(rollout.ending), rollout.detail),
            ),
            ("Stopped safely", safely.to_owned()),
            (
                "Fewest pods ready",
                format!("{} of {}", rollout.fewest_ready, self.subject.replicas),
            ),
            (
                "Forced exits",
                Some(names(&forced))
                    .filter(|n| !n.is_empty())
                    .unwrap_or_else(none),
            ),
            ("Recoveries", recoveries.unwrap_or_else(none)),
        ]
    }

    pub(super) fn circumstances(&self) -> Vec<(&'static str, String)> {
        let (subject, settings, versions) = (&self.subject, &self.settings, &self.versions);
        let service = || {
            format!(
                "the Service {}, port {}, path {}",
                subject.service, subject.port, settings.path
            )
        };
        let slow = settings
            .slow_path
            .as_ref()
            .map(|path| format!(", slow requests for {path}"));
        let concurrency = format!(
            "{} short requests a second, {}{}; {} under way at most",
            settings.rate,
            count(
                settings.persistent_connections as usize,
                "persistent connection"
            ),
            slow.unwrap_or_default(),
            self.peak_concurrency,
        );
        let harder = [
            settings.reduced_capacity.then(|| "no surge".to_owned()),
            settings
                .slow_routing_seconds
                .map(|lag| format!("routing {} late", duration(lag))),
        ];
        let harder = harder.into_iter().flatten().join(", ");
        let images = subject
            .containers
            .iter()
            .map(|container| &container.image)
            .join(", ");
        let hooks = subject
            .containers
            .iter()
            .map(|c| format!("{}: {}", c.name, hook(c)))
            .join(", ");
        let agents = versions.agents.join(", ");
        let mut rows = vec![
            (
                "Through",
                format!(
                    "{}, from {}",
                    settings.url.clone().unwrap_or_else(service),
                    settings.client_node
                ),
            ),
            ("Concurrency", concurrency),
            ("Image", images),
            (
                "Shutdown",
                format!("grace period {} s; {hooks}", subject.grace_seconds),
            ),
            ("Strategy", subject.strategy.clone()),
            ("Harder conditions", harder),
            (
                "Versions",
                format!(
                    "Sluice {agents}, plugin {}, Kubernetes {}",
                    versions.plugin, versions.kubernetes
                ),
            ),
            ("Drill", format!("{}, at {:.0}", self.drill, self.started)),
        ];
        rows.retain(|(_, value)| !value.is_empty());
        rows
    }

    pub(super) fn advice_rows(&self) -> Vec<(&'static str, String)> {
        let (advice, subject) = (&self.advice, &self.subject);
        let gaps = Spread::of(advice.gap_seconds.iter().copied());
        let Some((gaps, shutdown)) = gaps.zip(advice.shutdown) else {
            let why = "no sample: no deletion was seen to reach the nodes, so no delay is advised";
            return vec![("Gap", why.to_owned())];
        };
        let bound = if advice.lower_bound { "at least " } else { "" };
        let [worst, median, delay_margin, grace_margin, longest] = [
            gaps.max_seconds,
            gaps.p50_seconds,
            shutdown.pre_stop_margin_seconds,
            shutdown.grace_margin_seconds,
            shutdown.longest_request_seconds,
        ]
        .map(duration);
        let now = subject.containers.first().map_or_else(String::new, hook);
        let samples = count(gaps.samples, "sample");
        vec![
            (
                "Gap",
                format!(
                    "{bound}{worst} from a deletion to the last node's commit (the worst of {samples}; median {median})"
                ),
            ),
            (
                "preStop delay",
                format!(
                    "{bound}{} s, for that gap and a short request of {}, with a margin of {delay_margin} (now: {now})",
                    shutdown.pre_stop_seconds,
                    duration(shutdown.short_request_seconds)
                ),
            ),
            (
                "Grace period",
                format!(
                    "at least {} s, for that delay and a request of {longest}, with a margin of {grace_margin} (now: {} s)",
                    shutdown.grace_seconds, subject.grace_seconds
                ),
            ),
        ]
    }

    /// By title, the most frequent first, and direct requests last.
    pub(super) fn causes(&self) -> Vec<(String, Vec<&Failure>)> {
        let groups = self
            .failures
            .iter()
            .into_group_map_by(|failure| title(failure));
        let rank = |(title, all): &(String, Vec<&Failure>)| {
            (
                !all[0].operation.counts_as_failure(),
                usize::MAX - all.len(),
                title.clone(),
            )
        };
        groups.into_iter().sorted_by_key(rank).collect()
    }

    /// `#12 short, refused at +1.200 s on web-1: Connection refused`
    pub(super) fn describe(
        &self,
        Failure {
            operation, error, ..
        }: &Failure,
    ) -> String {
        let pod = self.lane(operation.pod.as_deref());
        let status = operation.status.map(|status| format!("status {status}"));
        format!(
            "#{} {}, {} at {} on {}: {}",
            operation.id,
            traffic(operation.traffic),
            outcome(operation.outcome),
            self.moment(operation.ended),
            pod.map_or("an unknown pod", |lane| &lane.pod.name),
            error.clone().or(status).unwrap_or_default(),
        )
    }

    /// Accepted and failed, less the direct ones.
    pub(super) fn requests_of(&self, lane: &Lane) -> [usize; 2] {
        let own = self.operations.iter().filter(|o| o.was_routed_to(lane));
        let accepted = own
            .clone()
            .filter(|o| o.outcome == Outcome::Accepted)
            .count();
        [accepted, own.filter(|o| o.outcome.is_failure()).count()]
    }

    /// For each deleted pod. The times after the deletion count from it.
    pub(super) fn retired_rows(&self) -> Vec<Vec<String>> {
        let retired = self
            .pods
            .iter()
            .filter_map(|lane| Some((lane.deleted?, lane)));
        let retired = retired.filter(|(deleted, _)| *deleted >= self.started);
        let row = |(deleted, lane): (Timestamp, &Lane)| {
            let after = |at| duration(seconds(deleted, at));
            let span = |from, to| format!("{} to {}", after(from), after(to));
            let departures = lane.routing.iter().filter(|routing| !routing.routed);
            let exit = lane
                .exits
                .iter()
                .max_by_key(|exit| (exit.forced, exit.at.latest));
            let exit = exit.map(|exit| {
                let forced = if exit.forced { ", FORCED" } else { "" };
                format!(
                    "{}, code {}{forced}",
                    span(exit.at.earliest, exit.at.latest),
                    exit.code
                )
            });
            let times = [
                lane.withdrawn().map(after),
                departures.map(|routing| routing.at.latest).max().map(after),
                lane.signal
                    .map(|signal| format!("by {}", after(signal.latest))),
                exit,
            ];
            let times = times.map(|time| time.unwrap_or_else(|| "unknown".to_owned()));
            let counts = self.requests_of(lane).map(|count| count.to_string());
            [lane.pod.name.clone(), self.moment(deleted)]
                .into_iter()
                .chain(times)
                .chain(counts)
                .collect()
        };
        retired
            .sorted_by_key(|(deleted, _)| *deleted)
            .map(row)
            .collect()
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
        let numbers = numbers.map(|number| number.to_string());
        [traffic(self.traffic).to_owned()]
            .into_iter()
            .chain(numbers)
            .collect()
    }
}
