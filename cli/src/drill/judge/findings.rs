//! Turns all that was seen into the receipt.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use sluice_proto::admin::Pool;
use sluice_proto::drill::{Outcome, Traffic};

use super::advice::{self, Evidence};
use super::cause::Facts;
use super::export;
use super::progress::End;
use super::requests::{Request, Requests};
use super::timeline::Timeline;
use crate::clock::seconds;
use crate::drill::receipt::format::{Ending, Failure, Operation, Receipt, Recovery, Rollout};
use crate::drill::receipt::format::{KIND, Settings, Tally, VERSION, Versions};
use crate::summary::remarks;

/// The traffic's last stretch, which shows what state the rollout has left.
const LAST_SECONDS: f64 = 1.0;

/// What is known before any traffic.
pub struct Metadata {
    pub drill: String,

    pub settings: Settings,
    pub versions: Versions,
    /// Sentences on what else chooses pods.
    pub bypasses: Vec<String>,
    pub publishes_unready: bool,
    /// The one that serves the cluster IP.
    pub pool: Pool,
}

pub struct Observations {
    pub timeline: Timeline,
    pub requests: Requests,
    pub started: Timestamp,
    pub began: Timestamp,
    pub ended: Timestamp,
    pub end: End,
}

pub fn receipt(metadata: Metadata, seen: Observations, clean_up: Vec<String>) -> Receipt {
    let mut timeline = seen.timeline;
    let requests = seen.requests.finish(&timeline.history);
    let operations = requests.iter().map(export::operation).collect_vec();
    timeline.finish(&operations);
    let failures = failures(&requests, &timeline, &metadata, seen.started);

    let saved = saved_by_failover(&requests, &timeline, &metadata.settings.client_node);

    let mut blind_spots = metadata.bypasses;
    for nodes in remarks(timeline.unseen()) {
        blind_spots.push(format!("routing went unseen on {nodes}"));
    }
    let advice = advice::advise(&Evidence {
        timeline: &timeline,
        operations: &operations,
        failures: &failures,
        settings: &metadata.settings,
        blind_spots: &blind_spots,
        publishes_unready: metadata.publishes_unready,
        saved_by_failover: saved,
    });
    let (ending, detail) = seen.end;
    let has_failed = operations.iter().any(Operation::counts_as_failure);
    let mut receipt = Receipt {
        kind: KIND.to_owned(),
        version: VERSION,
        drill: metadata.drill,
        passed: ending == Ending::Completed && !has_failed && !timeline.has_forced_exit(),
        inconclusive: false,
        started: seen.started,
        ended: seen.ended,
        subject: timeline.subject.clone(),
        settings: metadata.settings,
        versions: metadata.versions,
        rollout: Rollout {
            began: seen.began,
            ending,
            detail,
            stopped_safely: stopped_safely(ending, &timeline, &operations, seen.ended),
            fewest_ready: fewest_ready(&timeline, seen.began),
            clean_up,
        },
        traffic: tallies(&operations),
        peak_concurrency: peak_concurrency(&operations),
        saved_by_failover: (saved > 0).then_some(saved),
        advice,
        failures,
        recoveries: accepted(&requests).filter_map(recovery).collect(),
        pods: timeline
            .pods()
            .map(|pod| export::pod(&timeline, pod))
            .collect(),
        caveats: timeline.caveats.into_iter().collect(),
        operations,
    };
    if !receipt.reached_the_deployment() {
        let caveat = "no request is known to have reached the Deployment: --pod-header would tell";
        receipt.caveats.push(caveat.to_owned());
    }
    let shortfall = shortfall(&receipt.operations, receipt.settings.rate);
    receipt.caveats.extend(shortfall);
    receipt.withhold_an_unproven_pass();
    receipt
}

fn failures(
    requests: &[Request],
    timeline: &Timeline,
    metadata: &Metadata,
    started: Timestamp,
) -> Vec<Failure> {
    let settings = &metadata.settings;
    let starts = accepted(requests).filter_map(|r| Some((r.pod.as_ref()?, r.operation.started)));
    let facts = Facts {
        timeline,
        started,
        client_node: &settings.client_node,
        pool: metadata.pool,
        through_service: settings.url.is_none(),
        lag: SignedDuration::from_secs_f64(settings.slow_routing_seconds.unwrap_or(0.0)),
        first_accepted: starts.into_grouping_map().min(),
    };
    let failed = requests.iter().filter(|r| r.operation.outcome.is_failure());
    let failed = failed.sorted_by_key(|request| request.operation.ended);
    failed.map(|request| facts.explain(request)).collect()
}

fn accepted(requests: &[Request]) -> impl Iterator<Item = &Request> {
    let all = requests.iter();
    all.filter(|request| request.operation.outcome == Outcome::Accepted)
}

/// Only a connection's first request was at stake.
fn saved_by_failover(requests: &[Request], timeline: &Timeline, client_node: &str) -> usize {
    let was_dead = |&ip: &_| timeline.has_suspended(client_node, ip);
    let saved = accepted(requests).filter(|request| request.tried_before.iter().any(was_dead));
    let connections = saved.map(|request| &request.operation.connection);
    connections
        .unique_by(|it| (it.source_port, it.opened))
        .count()
}

fn recovery(request: &Request) -> Option<Recovery> {
    Some(Recovery {
        lost: request.operation.lost?,
        recovered: request.operation.ended,
        pod: request.pod.clone(),
    })
}

fn stopped_safely(
    ending: Ending,
    timeline: &Timeline,
    all: &[Operation],
    ended: Timestamp,
) -> Option<bool> {
    let watched = matches!(ending, Ending::Completed | Ending::Paused | Ending::Stalled);
    let short = all.iter().filter(|o| o.traffic == Traffic::Short);
    let last = short.clone().map(|operation| operation.started).max()?;
    let mut stretch = short.filter(|operation| seconds(operation.started, last) <= LAST_SECONDS);
    let answers = stretch.all(|operation| operation.outcome == Outcome::Accepted);
    let ready = timeline.pods().any(|pod| pod.is_ready_at(ended));
    (watched && timeline.is_at_rest()).then_some(answers && ready)
}

/// A client that is short of processor time, or of answers, leaves requests out.
fn shortfall(operations: &[Operation], rate: u32) -> Option<String> {
    let short = operations.iter().filter(|o| o.traffic == Traffic::Short);
    let (first, last) = short.clone().map(|o| o.started).minmax().into_option()?;
    let reached = short.count() as f64 / seconds(first, last);
    (reached < 0.8 * f64::from(rate)).then(|| {
        format!("the client sent only {reached:.0} short requests a second, and not {rate}")
    })
}

fn fewest_ready(timeline: &Timeline, began: Timestamp) -> usize {
    let listings = timeline.pods().flat_map(|pod| &pod.listings);
    let changes = listings.map(|listing| listing.at.max(began));
    let ready = changes.map(|at| timeline.pods().filter(|pod| pod.is_ready_at(at)).count());
    ready.min().unwrap_or(0)
}

fn tallies(operations: &[Operation]) -> Vec<Tally> {
    let kinds = operations.iter().map(|o| o.traffic).sorted().dedup();
    let tally = |traffic| {
        let own = || operations.iter().filter(|o| o.traffic == traffic);
        let count = |outcomes: &[Outcome]| own().filter(|o| outcomes.contains(&o.outcome)).count();
        Tally {
            traffic,
            sent: own().count(),
            tied_to_a_pod: own().filter(|operation| operation.pod.is_some()).count(),
            accepted: count(&[Outcome::Accepted]),
            retried: count(&[Outcome::Retried]),
            resets: count(&[Outcome::Reset]),
            refusals: count(&[Outcome::Refused, Outcome::Unreachable]),
            timeouts: count(&[Outcome::Timeout]),
            errors: count(&[Outcome::ErrorStatus, Outcome::Invalid]),
        }
    };
    kinds.map(tally).collect()
}

fn peak_concurrency(operations: &[Operation]) -> usize {
    let steps = |o: &Operation| [(o.started, 1), (o.ended, -1)];
    let steps = operations.iter().flat_map(steps);
    let levels = steps.sorted().scan(0_isize, |level, (_, step)| {
        *level += step;
        Some(*level)
    });
    levels.max().unwrap_or(0).unsigned_abs()
}
