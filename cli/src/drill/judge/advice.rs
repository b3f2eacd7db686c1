//! The shutdown settings that the measured gaps call for.

use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::admin::Pool;
use sluice_proto::drill::{Outcome, Traffic};

use super::timeline::Timeline;
use crate::clock::seconds;
use crate::drill::receipt::format::{Advice, Cause, Failure, Operation, Settings, Shutdown};
use crate::history::{Life, Listing, Move};
use crate::summary::{count, duration, names};

/// The delay's margin is the longest gap again, and at least this.
const LEAST_MARGIN_SECONDS: f64 = 2.0;
const GRACE_MARGIN_SECONDS: f64 = 5.0;

pub struct Evidence<'a> {
    pub timeline: &'a Timeline,
    pub operations: &'a [Operation],
    pub failures: &'a [Failure],
    pub settings: &'a Settings,
    /// A sentence for each reason why the true gap may be longer.
    pub blind_spots: &'a [String],
    pub publishes_unready: bool,
    pub saved_by_failover: usize,
}

pub fn advise(evidence: &Evidence) -> Advice {
    let timeline = evidence.timeline;
    let gaps = retired(timeline).filter_map(|pod| gap(pod, timeline));
    let gap_seconds = gaps.filter(|_| !evidence.publishes_unready).collect_vec();
    let worst = gap_seconds.iter().copied().reduce(f64::max);
    let all = evidence.operations.iter();
    let short = all.clone().filter(|o| o.traffic != Traffic::Slow);
    let no_delay_helps = incurable(evidence);
    Advice {
        shutdown: worst.map(|worst| shutdown(worst, longest(short), longest(all))),
        lower_bound: !evidence.blind_spots.is_empty(),
        gap_seconds,
        notes: notes(evidence, &no_delay_helps),
        no_delay_helps,
    }
}

fn notes(evidence: &Evidence, incurable: &[Cause]) -> Vec<String> {
    let timeline = evidence.timeline;
    let operations = evidence.operations;
    let mut notes = Vec::new();
    if evidence.publishes_unready {
        notes.push("No delay helps while the Service has publishNotReadyAddresses: pods get connections until they are gone.".to_owned());
    }
    if evidence.saved_by_failover > 0 {
        let saved = count(evidence.saved_by_failover, "request");
        notes.push(format!("Failover saved {saved} from pods that had stopped. The preStop delay is still needed: failover does nothing for a request in flight, or for an ingress controller that dials pods."));
    }
    let reasons = incurable.iter().copied().filter_map(why_no_delay_helps);
    notes.extend(reasons.map(str::to_owned));
    for why in evidence.blind_spots {
        notes.push(format!("The gap is only a lower bound: {why}."));
    }
    let was_kept = |pod: &Life| pod.moves.iter().any(|m| was_last_resort(pod, m, timeline));
    if let Some(pods) = name_retired(timeline, was_kept) {
        notes.push(format!("With no other pod ready, nodes kept sending to {pods}. That time is left out of the gap."));
    }
    if let Some(lag) = evidence.settings.slow_routing_seconds.map(duration) {
        notes.push(format!(
            "The gap includes the {lag} that --slow-routing added."
        ));
    }
    notes.extend(slow_requests(evidence));
    let was_reached = |pod: &Life| operations.iter().any(|o| o.was_routed_to(&pod.id.uid));
    if timeline.pods().any(was_reached)
        && let Some(pods) = name_retired(timeline, |pod| !was_reached(pod))
    {
        notes.push(format!("No request was seen to reach {pods}."));
    }
    notes
}

fn retired(timeline: &Timeline) -> impl Iterator<Item = &Life> {
    timeline.old_pods().filter(|pod| pod.deleted.is_some())
}

/// `None` if the test holds for none.
fn name_retired(timeline: &Timeline, test: impl Fn(&Life) -> bool) -> Option<String> {
    let pods = retired(timeline).filter(|pod| test(pod));
    let pods = pods.map(|pod| &pod.id.name).collect_vec();
    (!pods.is_empty()).then(|| names(&pods))
}

/// From the deletion to the last node's commit, at the latest that the clocks allow.
fn gap(pod: &Life, timeline: &Timeline) -> Option<f64> {
    let deleted = pod.deleted?;
    let newest_first = pod.moves.iter().rev();
    let mut last_moves = newest_first
        .unique_by(|m| (&m.node, m.pool == Pool::Local))
        .collect_vec();
    last_moves.retain(|one| !was_last_resort(pod, one, timeline));
    let last = last_moves.iter().map(|one| one.at.latest).max()?;
    let gap = seconds(deleted, last);
    // A pod that was unready first says nothing about a deletion's way to the nodes.
    let was_in_service = pod.is_ready_at(deleted) || gap > 0.0;
    (was_in_service && last_moves.iter().all(|one| !one.entered)).then_some(gap.max(0.0))
}

/// Then a node keeps a terminating pod for as long as it serves, whatever the delay.
fn was_last_resort(pod: &Life, one: &Move, timeline: &Timeline) -> bool {
    let pods = timeline.pods();
    let mut pool = pods.filter(|other| other.may_join(&one.node, one.pool));
    let is_alone = |at| !pool.any(|other| other.is_ready_at(at));
    !one.entered && Listing::withdrawal(&pod.listings).is_some_and(is_alone)
}

/// The last request that is routed to a pod must also end before the signal.
fn shutdown(worst_gap: f64, short_request_seconds: f64, longest_request_seconds: f64) -> Shutdown {
    let exposed = worst_gap + short_request_seconds;
    let pre_stop_seconds = whole(exposed + worst_gap.max(LEAST_MARGIN_SECONDS));
    let needed = f64::from(pre_stop_seconds) + longest_request_seconds;
    let grace_seconds = whole(needed + GRACE_MARGIN_SECONDS);
    Shutdown {
        pre_stop_seconds,
        pre_stop_margin_seconds: f64::from(pre_stop_seconds) - exposed,
        short_request_seconds,
        grace_seconds,
        grace_margin_seconds: f64::from(grace_seconds) - needed,
        longest_request_seconds,
    }
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "a drill lasts no 136 years"
)]
fn whole(seconds: f64) -> u32 {
    seconds.ceil() as u32
}

/// A request that was cut would have taken at least as long as it had.
fn longest<'a>(operations: impl Iterator<Item = &'a Operation>) -> f64 {
    let worked_on = operations.filter(|o| matches!(o.outcome, Outcome::Accepted | Outcome::Reset));
    let lengths = worked_on.map(|o| seconds(o.started, o.ended));
    lengths.fold(0.0, f64::max)
}

fn incurable(evidence: &Evidence) -> Vec<Cause> {
    let mut causes = BTreeSet::new();
    for failure in evidence.failures {
        // A delay outlasts a request on a new connection, but a kept one can bring another at any time.
        let is_outlasted =
            failure.cause == Cause::ExitedWithWork && failure.operation.traffic == Traffic::Short;
        if failure.operation.counts_as_failure() && !is_outlasted {
            causes.insert(failure.underlying_cause.unwrap_or(failure.cause));
        }
    }
    if evidence.timeline.has_forced_exit() {
        causes.insert(Cause::Killed);
    }
    causes.retain(|&cause| why_no_delay_helps(cause).is_some());
    causes.into_iter().collect()
}

fn why_no_delay_helps(cause: Cause) -> Option<&'static str> {
    Some(match cause {
        Cause::ExitedWithWork => {
            "No delay saves a request on a kept-alive connection that is in hand at the signal: the process must finish it before it exits."
        }
        Cause::Killed => {
            "No delay prevents a forced exit: the process must stop on SIGTERM, within its grace period."
        }
        Cause::NoEndpoint => "No delay makes up for a time without a ready pod.",
        Cause::ReadyTooEarly => "No delay helps a pod that is ready before it can answer.",
        Cause::RoutingLagged | Cause::CouldNotReconnect | Cause::Unknown => return None,
    })
}

fn slow_requests(evidence: &Evidence) -> Vec<String> {
    if evidence.settings.slow_path.is_none() {
        return vec![
            "Only short requests were sent. Give --slow-path to test work in hand.".to_owned(),
        ];
    }
    let mut slow = evidence.operations.iter().collect_vec();
    slow.retain(|o| o.traffic == Traffic::Slow && o.outcome != Outcome::Retried);
    let spans = |pod: &Life, at: Timestamp| {
        let mut own = slow.iter().filter(|o| o.was_routed_to(&pod.id.uid));
        own.any(|o| o.outcome.is_failure() || (o.started..=o.ended).contains(&at))
    };
    let spanned = |pod: &Life| match evidence.timeline.signal(pod) {
        Some(signal) => spans(pod, signal.earliest) || spans(pod, signal.latest),
        None => pod.deleted.is_some_and(|at| spans(pod, at)),
    };
    let mut notes = Vec::new();
    if let Some(pods) = name_retired(evidence.timeline, |pod| !spanned(pod)) {
        notes.push(format!(
            "No slow request is known to have spanned the stopping of {pods}."
        ));
    }
    if !slow.is_empty() && slow.iter().all(|o| o.outcome != Outcome::Accepted) {
        let note = "No slow request ran to its end, so the grace period may have to be longer.";
        notes.push(note.to_owned());
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_covers_the_gap_and_a_short_request_with_a_margin() {
        for (gap, short, longest, expected) in [
            (0.05, 0.01, 0.01, (3, 9)),
            (0.05, 1.0, 1.0, (4, 10)),
            (2.0, 0.0, 3.0, (4, 12)),
            (4.2, 0.0, 0.0, (9, 14)),
        ] {
            let advice = shutdown(gap, short, longest);
            assert_eq!((advice.pre_stop_seconds, advice.grace_seconds), expected);
        }
    }
}
