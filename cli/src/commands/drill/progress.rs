//! When to roll, when to pause, and when there is nothing more to see.

use jiff::Timestamp;
use sluice_proto::drill::{Outcome, Traffic};

use super::receipt::{Ending, Lane, Role};
use super::requests::Requests;
use super::timeline::Timeline;
use super::workload::Workload;
use crate::clock::seconds;
use crate::summary::count;

/// Bounds the plugin's memory, and the receipt.
pub const MOST_OPERATIONS: usize = 200_000;

/// How long all must be well before the roll, and still after it.
const CALM_SECONDS: f64 = 2.0;
const BASELINE_SECONDS: f64 = 20.0;

/// A Service that other pods keep changing is never still.
const SETTLING_SECONDS: f64 = 15.0;

/// How the rollout ended, and a sentence on that.
pub type End = (Ending, String);

/// Whether the traffic works without any rollout. `None` while that is open.
pub fn baseline(
    requests: &Requests,
    started: Timestamp,
    now: Timestamp,
    slow_ones_placed: bool,
) -> Option<Result<(), String>> {
    let failure = requests.last_failure();
    let since = failure.map_or(started, |failure| failure.ended);
    let mut latest = requests.all.iter().rev();
    let works = latest.any(|operation| {
        let is_short = operation.traffic == Traffic::Short;
        is_short && operation.outcome == Outcome::Accepted && operation.started > since
    });
    let overdue = seconds(started, now) >= BASELINE_SECONDS;
    if works && seconds(since, now) >= CALM_SECONDS && (slow_ones_placed || overdue) {
        return Some(Ok(()));
    }
    let why = failure.map_or("no request has been answered".to_owned(), |failure| {
        let status = failure
            .status
            .map(|status| format!("the status is {status}"));
        let flag = if failure.traffic == Traffic::Slow {
            " for --slow-path"
        } else {
            ""
        };
        let what = failure.error.clone().or(status).unwrap_or_default();
        format!("{what}{flag}, at {}", failure.connection.destination)
    });
    overdue.then(|| {
        Err(format!(
            "requests fail without any rollout, so none was begun: {why}"
        ))
    })
}

/// `ours` is the Deployment as the drill's own write left it, and `now` is `None` once it is gone.
pub fn ending(ours: &Workload, now: Option<&Workload>) -> Option<End> {
    let superseded = |how| {
        Some((
            Ending::Superseded,
            format!("someone else {how} the Deployment"),
        ))
    };
    let now = match now {
        None => return superseded("deleted"),
        Some(now) if now.uid != ours.uid => return superseded("replaced"),
        Some(now) if now.generation < ours.generation => return None,
        Some(now) => now,
    };
    match &now.stalled {
        _ if now.spec.template != ours.spec.template => superseded("changed the pods of"),
        _ if now.is_paused() => superseded("paused"),
        _ if now.is_rolled_out() => {
            let replicas = count(usize::try_from(now.replicas()).unwrap_or(0), "replica");
            Some((
                Ending::Completed,
                format!("all is up to date, with {replicas}"),
            ))
        }
        Some(why) if now.is_observed() => Some((Ending::Stalled, why.clone())),
        _ => None,
    }
}

/// Whether none of the Deployment's pods is on its way out.
pub fn is_at_rest(lanes: &[Lane]) -> bool {
    let mut ours = lanes.iter().filter(|lane| lane.role != Role::Other);
    ours.all(|lane| lane.deleted.is_none() || lane.gone.is_some())
}

/// Whether the last change has had time to reach the nodes. `lag` is that of `--slow-routing`.
pub fn is_settled(timeline: &Timeline, ended: Timestamp, now: Timestamp, lag: f64) -> bool {
    let ours = timeline
        .lanes
        .iter()
        .filter(|lane| lane.role != Role::Other);
    let last_gone = ours.filter_map(|lane| lane.gone).fold(ended, Ord::max);
    let still = seconds(timeline.last_change.max(ended), now) >= CALM_SECONDS;
    let waited = seconds(last_gone, now) - lag;
    is_at_rest(&timeline.lanes) && waited >= CALM_SECONDS && (still || waited >= SETTLING_SECONDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_drills_own_rollout_completes() {
        let ours = Workload {
            generation: 2,
            observed_generation: 1,
            pods: 1,
            updated: 1,
            available: 1,
            ..Workload::default()
        };
        let changes: [(fn(&mut Workload), _); 8] = [
            (|now| now.generation = 1, None),
            (|now| now.observed_generation = 1, None),
            (|now| now.pods = 2, None),
            (|_| {}, Some(Ending::Completed)),
            (
                |now| (now.pods, now.stalled) = (2, Some(String::new())),
                Some(Ending::Stalled),
            ),
            (|now| now.spec.paused = Some(true), Some(Ending::Superseded)),
            (
                |now| now.spec.template.spec = Some(Default::default()),
                Some(Ending::Superseded),
            ),
            (|now| now.uid.push('2'), Some(Ending::Superseded)),
        ];
        for (change, expected) in changes {
            let mut now = ours.clone();
            now.observed_generation = 2;
            change(&mut now);
            assert_eq!(
                ending(&ours, Some(&now)).map(|end| end.0),
                expected,
                "{now:?}"
            );
        }
    }
}
