//! The shutdown settings that the measured gaps call for.

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::admin::Pool;
use sluice_proto::drill::{Outcome, Traffic};

use crate::clock::seconds;
use crate::drill::receipt::format::{
    Advice, Cause, Failure, Lane, Operation, Role, Routing, Settings, Shutdown,
};
use crate::summary::{duration, names};

/// The delay's margin is the longest gap again, and at least this.
const LEAST_MARGIN_SECONDS: f64 = 2.0;
const GRACE_MARGIN_SECONDS: f64 = 5.0;

pub struct Evidence<'a> {
    pub lanes: &'a [Lane],
    pub operations: &'a [Operation],
    pub failures: &'a [Failure],
    pub settings: &'a Settings,
    /// A sentence for each reason why the true gap may be longer.
    pub blind_spots: &'a [String],
    pub publishes_unready: bool,
}

pub fn advise(evidence: &Evidence) -> Advice {
    let Evidence {
        lanes, settings, ..
    } = evidence;
    let gaps = retired(lanes).filter_map(|lane| gap(lane, lanes));
    let gap_seconds = gaps.filter(|_| !evidence.publishes_unready).collect_vec();
    let worst = gap_seconds.iter().copied().reduce(f64::max);

    let mut notes = Vec::from_iter(evidence.publishes_unready.then(|| {
        "No delay helps while the Service has publishNotReadyAddresses: pods get connections until they are gone.".to_owned()
    }));
    let no_delay_helps = incurable(evidence);
    notes.extend(
        no_delay_helps
            .iter()
            .map(|&cause| why_no_delay_helps(cause).to_owned()),
    );
    let bounds = evidence.blind_spots.iter();
    notes.extend(bounds.map(|why| format!("The gap is only a lower bound: {why}.")));
    let last_resorts = name_retired(lanes, |lane| {
        lane.routing.iter().any(|r| was_last_resort(lane, r, lanes))
    });
    notes.extend(last_resorts.map(|pods| {
        format!("With no other pod ready, nodes kept sending to {pods}. That time is left out of the gap.")
    }));
    notes.extend(settings.slow_routing_seconds.map(|lag| {
        format!(
            "The gap includes the {} that --slow-routing added.",
            duration(lag)
        )
    }));
    notes.extend(slow_requests(evidence));
    let got = |lane: &Lane| evidence.operations.iter().any(|o| o.was_routed_to(lane));
    let idle = name_retired(lanes, |lane| !got(lane)).filter(|_| lanes.iter().any(got));
    notes.extend(idle.map(|pods| format!("No request was seen to reach {pods}.")));

    let longest = |with_slow| {
        let all = evidence.operations.iter();
        longest_request(all.filter(|o| with_slow || o.traffic != Traffic::Slow))
    };
    Advice {
        shutdown: worst.map(|worst| shutdown(worst, longest(false), longest(true))),
        lower_bound: !evidence.blind_spots.is_empty(),
        gap_seconds,
        no_delay_helps,
        notes,
    }
}

fn retired(lanes: &[Lane]) -> impl Iterator<Item = &Lane> {
    lanes
        .iter()
        .filter(|lane| lane.role == Role::Old && lane.deleted.is_some())
}

/// `None` if the test holds for none.
fn name_retired(lanes: &[Lane], test: impl Fn(&Lane) -> bool) -> Option<String> {
    let pods = retired(lanes)
        .filter(|lane| test(lane))
        .map(|lane| &lane.pod.name);
    Some(names(&pods.collect_vec())).filter(|names| !names.is_empty())
}

/// From the deletion to the last node's commit, at the latest that the clocks allow.
fn gap(lane: &Lane, lanes: &[Lane]) -> Option<f64> {
    let last_moves = lane
        .routing
        .iter()
        .rev()
        .unique_by(|r| (&r.node, r.pool == Pool::Local));
    let last_moves = last_moves
        .filter(|r| !was_last_resort(lane, r, lanes))
        .collect_vec();
    let last = last_moves.iter().map(|routing| routing.at.latest).max()?;
    let gap = seconds(lane.deleted?, last);
    // A pod that was unready first says nothing about a deletion's way to the nodes.
    let was_in_service = lane.is_ready_at(lane.deleted?) || gap > 0.0;
    (was_in_service && last_moves.iter().all(|r| !r.routed)).then_some(gap.max(0.0))
}

/// Then a node keeps a terminating pod for as long as it serves, whatever the delay.
fn was_last_resort(lane: &Lane, routing: &Routing, lanes: &[Lane]) -> bool {
    let in_pool = |other: &&Lane| routing.pool != Pool::Local || other.pod.node == lane.pod.node;
    let is_alone = |at| {
        !lanes
            .iter()
            .filter(in_pool)
            .any(|other| other.is_ready_at(at))
    };
    !routing.routed && lane.withdrawn().is_some_and(is_alone)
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
fn longest_request<'a>(operations: impl Iterator<Item = &'a Operation>) -> f64 {
    let worked_on = |o: &&Operation| matches!(o.outcome, Outcome::Accepted | Outcome::Reset);
    let lengths = operations.filter(worked_on);
    lengths
        .map(|o| seconds(o.started, o.ended))
        .fold(0.0, f64::max)
}

fn incurable(evidence: &Evidence) -> Vec<Cause> {
    let counted = evidence
        .failures
        .iter()
        .filter(|f| f.operation.counts_as_failure());
    // A delay outlasts a request on a new connection, but a kept one can bring another at any time.
    let counted = counted
        .filter(|f| f.cause != Cause::ExitedWithWork || f.operation.traffic != Traffic::Short);
    let causes = counted.map(|failure| failure.underlying_cause.unwrap_or(failure.cause));
    let forced = evidence
        .lanes
        .iter()
        .any(Lane::was_forced)
        .then_some(Cause::Killed);
    let causes = causes
        .chain(forced)
        .filter(|&cause| !why_no_delay_helps(cause).is_empty());
    causes.sorted().dedup().collect()
}

fn why_no_delay_helps(cause: Cause) -> &'static str {
    match cause {
        Cause::ExitedWithWork => {
            "No delay saves a request on a kept-alive connection that is in hand at the signal: the process must finish it before it exits."
        }
        Cause::Killed => {
            "No delay prevents a forced exit: the process must stop on SIGTERM, within its grace period."
        }
        Cause::NoEndpoint => "No delay makes up for a time without a ready pod.",
        Cause::ReadyTooEarly => "No delay helps a pod that is ready before it can answer.",
        Cause::RoutingLagged | Cause::CouldNotReconnect | Cause::Unknown => "",
    }
}

fn slow_requests(evidence: &Evidence) -> Vec<String> {
    if evidence.settings.slow_path.is_none() {
        return vec![
            "Only short requests were sent. Give --slow-path to test work in hand.".to_owned(),
        ];
    }
    let slow = evidence
        .operations
        .iter()
        .filter(|o| o.traffic == Traffic::Slow && o.outcome != Outcome::Retried)
        .collect_vec();
    let spans = |lane: &Lane, at: Timestamp| {
        let mut own = slow.iter().filter(|o| o.was_routed_to(lane));
        own.any(|o| o.outcome.is_failure() || (o.started..=o.ended).contains(&at))
    };
    let spanned = |lane: &Lane| match lane.signal {
        Some(signal) => spans(lane, signal.earliest) || spans(lane, signal.latest),
        None => lane.deleted.is_some_and(|at| spans(lane, at)),
    };
    let missed = name_retired(evidence.lanes, |lane| !spanned(lane));
    let missed = missed
        .map(|pods| format!("No slow request is known to have spanned the stopping of {pods}."));
    let unfinished = !slow.is_empty() && slow.iter().all(|o| o.outcome != Outcome::Accepted);
    let unfinished = unfinished.then(|| {
        "No slow request ran to its end, so the grace period may have to be longer.".to_owned()
    });
    missed.into_iter().chain(unfinished).collect()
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
