//! When a rollout has ended, and when there is nothing more to see.

use jiff::Timestamp;

use super::timeline::Timeline;
use crate::clock::seconds;
use crate::drill::receipt::format::Ending;
use crate::drill::workload::Workload;
use crate::summary::count;

/// Bounds the plugin's memory, and the receipt.
pub const MOST_OPERATIONS: usize = 200_000;

const CALM_SECONDS: f64 = 2.0;

/// A quota can free up as pods end. After this long without any change, it will not.
const BLOCKED_SECONDS: f64 = 30.0;

/// A Service that other pods keep changing is never still.
const SETTLING_SECONDS: f64 = 15.0;

/// How the rollout ended, and a sentence on that.
pub type End = (Ending, String);

/// `ours` is the Deployment as the drill's own write left it, and `now` is `None` once it is gone.
/// `idle` is the time for which no pod has changed, or been on its way out.
pub fn ending(ours: &Workload, now: Option<&Workload>, idle: f64) -> Option<End> {
    let superseded = |how| {
        let detail = format!("someone else {how} the Deployment");
        Some((Ending::Superseded, detail))
    };
    let now = match now {
        None => return superseded("deleted"),
        Some(now) if now.uid != ours.uid => return superseded("replaced"),
        Some(now) if now.generation < ours.generation => return None,
        Some(now) => now,
    };
    let blocked = now.blocked.as_ref().filter(|_| idle >= BLOCKED_SECONDS);
    match now.stalled.as_ref().or(blocked) {
        _ if now.spec.template != ours.spec.template => superseded("changed the pods of"),
        _ if now.is_paused() => superseded("paused"),
        _ if now.is_rolled_out() => {
            let replicas = count(usize::try_from(now.replicas()).unwrap_or(0), "replica");
            let detail = format!("all is up to date, with {replicas}");
            Some((Ending::Completed, detail))
        }
        Some(why) if now.is_observed() => Some((Ending::Stalled, why.clone())),
        _ => None,
    }
}

pub fn idle_seconds(timeline: &Timeline, now: Timestamp) -> f64 {
    match timeline.is_at_rest() {
        true => seconds(timeline.last_change, now),
        false => 0.0,
    }
}

/// Whether the last change has had time to reach the nodes. `lag` is that of `--slow-routing`.
pub fn is_settled(timeline: &Timeline, ended: Timestamp, now: Timestamp, lag: f64) -> bool {
    let removals = timeline.own_pods().filter_map(|pod| pod.gone);
    let last_gone = removals.fold(ended, Ord::max);
    let still = seconds(timeline.last_change.max(ended), now) >= CALM_SECONDS;
    let waited = seconds(last_gone, now) - lag;
    timeline.is_at_rest() && waited >= CALM_SECONDS && (still || waited >= SETTLING_SECONDS)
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
        let changes: [(fn(&mut Workload), _); 9] = [
            (
                |now| (now.pods, now.blocked) = (2, Some(String::new())),
                Some(Ending::Stalled),
            ),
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
                ending(&ours, Some(&now), 30.0).map(|end| end.0),
                expected,
                "{now:?}"
            );
        }
    }
}
