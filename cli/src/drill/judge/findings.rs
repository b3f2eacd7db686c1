//! Turns all that was seen into the receipt.

use std::collections::HashMap;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use sluice_proto::drill::{Outcome, Traffic};

use super::advice::{self, Evidence};
use super::cause::Scene;
use super::progress::{End, is_at_rest};
use super::requests::Requests;
use super::timeline::Timeline;
use crate::clock::seconds;
use crate::drill::receipt::format::{
    self as receipt, Ending, Exit, Failure, Lane, Operation, Receipt, Recovery, Rollout,
};
use crate::drill::receipt::format::{Settings, Subject, Tally, Versions};
use crate::summary::{Remark, group};

/// The traffic's last stretch, which shows what state the rollout has left.
const LAST_SECONDS: f64 = 1.0;

/// What is known before any traffic.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub drill: String,
    pub subject: Subject,
    pub settings: Settings,
    pub versions: Versions,
    /// Sentences on what else chooses pods.
    pub bypasses: Vec<String>,
    pub publishes_unready: bool,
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
    let Observations {
        mut timeline,
        mut requests,
        end: (ending, detail),
        ..
    } = seen;
    let unseen = timeline
        .unseen
        .iter()
        .map(|(node, why)| (&**node, Remark::from(why)));
    let unseen = group(unseen)
        .into_iter()
        .map(|nodes| format!("routing went unseen on {nodes}"));
    let blind_spots = metadata.bypasses.into_iter().chain(unseen).collect_vec();
    let mut caveats = Vec::from_iter(std::mem::take(&mut timeline.caveats));
    let mut pods = timeline.finish(&metadata.subject);
    narrow_exits(&mut pods, &requests, &metadata.subject);
    requests.all.sort_by_key(|request| request.id);
    let (operations, failures, recoveries) = tie(
        &requests,
        &pods,
        &metadata.subject,
        &metadata.settings,
        seen.started,
    );
    if !receipt::reached_the_deployment(&operations, &pods) {
        let caveat = "no request is known to have reached the Deployment: --pod-header would tell";
        caveats.push(caveat.to_owned());
    }
    caveats.extend(shortfall(&operations, metadata.settings.rate));
    let advice = advice::advise(&Evidence {
        lanes: &pods,
        operations: &operations,
        failures: &failures,
        settings: &metadata.settings,
        blind_spots: &blind_spots,
        publishes_unready: metadata.publishes_unready,
    });
    let spoiled =
        operations.iter().any(Operation::counts_as_failure) || pods.iter().any(Lane::was_forced);
    let mut receipt = Receipt {
        kind: receipt::KIND.to_owned(),
        version: receipt::VERSION,
        drill: metadata.drill,
        passed: ending == Ending::Completed && !spoiled,
        inconclusive: false,
        started: seen.started,
        ended: seen.ended,
        subject: metadata.subject,
        settings: metadata.settings,
        versions: metadata.versions,
        rollout: Rollout {
            began: seen.began,
            ending,
            detail,
            stopped_safely: stopped_safely(ending, &pods, &operations, seen.ended),
            fewest_ready: fewest_ready(&pods, seen.began),
            clean_up,
        },
        traffic: tallies(&operations),
        peak_concurrency: peak_concurrency(&operations),
        advice,
        failures,
        recoveries,
        caveats,
        pods,
        operations,
    };
    receipt.withhold_an_unproven_pass();
    receipt
}

/// The kubelet's stamp leaves a second open. A process that accepted a request in it still ran.
fn narrow_exits(lanes: &mut [Lane], requests: &Requests, subject: &Subject) {
    let accepted = requests
        .all
        .iter()
        .filter(|r| r.outcome == Outcome::Accepted);
    let alive =
        accepted.filter_map(|r| Some((requests.pod_of(r, lanes)?.pod.uid.clone(), r.started)));
    let last_alive = alive.into_grouping_map().max();
    for lane in lanes {
        let own = lane
            .exits
            .iter_mut()
            .filter(|exit| exit.container == subject.serving());
        for Exit { at, .. } in own {
            let alive = last_alive
                .get(&lane.pod.uid)
                .filter(|&&alive| alive <= at.latest);
            at.earliest = alive.map_or(at.earliest, |&alive| alive.max(at.earliest));
        }
    }
}

fn tie(
    requests: &Requests,
    lanes: &[Lane],
    subject: &Subject,
    settings: &Settings,
    started: Timestamp,
) -> (Vec<Operation>, Vec<Failure>, Vec<Recovery>) {
    let tied = requests.all.iter().map(|request| {
        let pod = requests.pod_of(request, lanes);
        let operation = Operation {
            id: request.id,
            traffic: request.traffic,
            opened: request.connection.opened,
            started: request.started,
            ended: request.ended,
            outcome: request.outcome,
            status: request.status,
            pod: pod.map(|lane| lane.pod.uid.clone()),
        };
        (request, operation, pod)
    });
    let tied = tied.collect_vec();
    let accepted = || {
        tied.iter()
            .filter(|(request, ..)| request.outcome == Outcome::Accepted)
    };
    let firsts = accepted()
        .rev()
        .filter_map(|(_, o, _)| Some((o.pod.clone()?, o.started)));
    let scene = Scene {
        lanes,
        started,
        client_node: &settings.client_node,
        through_service: settings.url.is_none(),
        serving: subject.serving(),
        lag: SignedDuration::from_secs_f64(settings.slow_routing_seconds.unwrap_or(0.0)),
        first_accepted: HashMap::from_iter(firsts),
    };
    let failed = tied
        .iter()
        .filter(|(request, ..)| request.outcome.is_failure());
    let failures =
        failed.map(|(request, operation, pod)| scene.explain(request, operation.clone(), *pod));
    let recoveries = accepted().filter_map(|(request, operation, _)| {
        Some(Recovery {
            lost: request.lost?,
            recovered: request.ended,
            pod: operation.pod.clone(),
        })
    });
    let failures = failures
        .sorted_by_key(|failure| failure.operation.ended)
        .collect();
    let recoveries = recoveries.collect();
    (
        tied.into_iter()
            .map(|(_, operation, _)| operation)
            .collect(),
        failures,
        recoveries,
    )
}

fn stopped_safely(
    ending: Ending,
    lanes: &[Lane],
    all: &[Operation],
    ended: Timestamp,
) -> Option<bool> {
    let watched = matches!(ending, Ending::Completed | Ending::Paused | Ending::Stalled);
    let short = all
        .iter()
        .filter(|operation| operation.traffic == Traffic::Short);
    let last = short.clone().map(|operation| operation.started).max()?;
    let mut stretch = short.filter(|operation| seconds(operation.started, last) <= LAST_SECONDS);
    let answers = stretch.all(|operation| operation.outcome == Outcome::Accepted);
    let ready = lanes.iter().any(|lane| lane.is_ready_at(ended));
    (watched && is_at_rest(lanes)).then_some(answers && ready)
}

/// A client that is short of processor time, or of answers, leaves requests out.
fn shortfall(operations: &[Operation], rate: u32) -> Option<String> {
    let starts = || {
        operations
            .iter()
            .filter(|o| o.traffic == Traffic::Short)
            .map(|o| o.started)
    };
    let (first, last) = starts().minmax().into_option()?;
    let reached = starts().count() as f64 / seconds(first, last);
    (reached < 0.8 * f64::from(rate)).then(|| {
        format!("the client sent only {reached:.0} short requests a second, and not {rate}")
    })
}

fn fewest_ready(lanes: &[Lane], began: Timestamp) -> usize {
    let changes = lanes
        .iter()
        .flat_map(|lane| &lane.listings)
        .map(|listing| listing.at.max(began));
    let ready = changes.map(|at| lanes.iter().filter(|lane| lane.is_ready_at(at)).count());
    ready.min().unwrap_or(0)
}

fn tallies(operations: &[Operation]) -> Vec<Tally> {
    let kinds = operations
        .iter()
        .map(|operation| operation.traffic)
        .sorted()
        .dedup();
    let tally = |traffic| {
        let own = || {
            operations
                .iter()
                .filter(|operation| operation.traffic == traffic)
        };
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
    let steps = operations
        .iter()
        .flat_map(|o| [(o.started, 1), (o.ended, -1)]);
    let levels = steps.sorted().scan(0_isize, |level, (_, step)| {
        *level += step;
        Some(*level)
    });
    levels.max().unwrap_or(0).unsigned_abs()
}
