//! Puts each cause ahead of its effect.
//!
//! What the plugin sees through the API has happened a little earlier. So if it has seen an
//! effect first, on another watch or on a node, the cause had happened by then too.

use jiff::Timestamp;

use super::change::Change;
use super::deliveries::Deliveries;
use crate::clock::seconds;

/// What is seen later than this after its supposed effect was not the cause.
const OVERTAKING_SECONDS: f64 = 1.0;

pub fn in_order(change: &Change, deliveries: &Deliveries) -> Change {
    let mut change = change.clone();
    let mut next = Timestamp::MAX;
    for step in change.steps.iter_mut().rev() {
        let received = deliveries.first_receipt(&step.version);
        step.at = step.at.min(next).min(received.unwrap_or(Timestamp::MAX));
        next = step.at;
    }
    for index in 0..change.steps.len() {
        let effect = change.steps[index].at;
        if let Some(cause) = change.cause_of(index)
            && (change.late || seconds(effect, cause) < OVERTAKING_SECONDS)
        {
            bring_forward(&mut change, cause, effect);
        }
    }
    if let Some(((first, _), condition)) = change.failures.first_mut().zip(change.condition) {
        *first = condition.min(*first);
    }
    change
}

/// The pod's own watch is in order, so all that it showed by `seen` had happened by `by`.
fn bring_forward(change: &mut Change, seen: Timestamp, by: Timestamp) {
    let times = [&mut change.deleted, &mut change.condition, &mut change.gone];
    let exits = change.exits.iter_mut().map(|(at, _)| at);
    for time in times.into_iter().flatten().chain(exits) {
        if *time <= seen {
            *time = by.min(*time);
        }
    }
}
