//! Why a request failed, with the evidence and the next thing to check.

use std::collections::HashMap;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use sluice_proto::admin::Pool;
use sluice_proto::drill::{Operation, Outcome, Traffic};

use super::export;
use super::requests::Request;
use super::timeline::Timeline;
use crate::clock::seconds;
use crate::drill::receipt::format::{Cause, Failure};
use crate::history::{Exit, Life};
use crate::summary::{duration, names};

/// The plugin's watch can hear of a change this much later than a kubelet or an agent.
const WATCH_LAG: SignedDuration = SignedDuration::from_secs(1);

/// For so long after it turned ready, a pod's failures count as a cold start.
const WARM_UP_SECONDS: f64 = 5.0;

/// What a failure is judged by.
pub struct Facts<'a> {
    pub timeline: &'a Timeline,
    pub started: Timestamp,
    pub client_node: &'a str,
    /// The one that serves the cluster IP. A pod can be in the other and get none of the client's requests.
    pub pool: Pool,
    pub through_service: bool,
    /// That of `--slow-routing`.
    pub lag: SignedDuration,
    /// By UID: when the first request began that the pod accepted.
    pub first_accepted: HashMap<&'a String, Timestamp>,
}

/// A cause, and the sentences that support it.
type Finding = (Cause, Vec<String>);

impl Facts<'_> {
    pub fn explain(&self, request: &Request) -> Failure {
        let operation = &request.operation;
        let uid = request.pod.as_ref();
        let (cause, evidence) = match uid.and_then(|uid| self.timeline.history.pod(uid)) {
            None => self.without_pod(operation),
            Some(pod) => self.with_pod(request, pod),
        };
        let mut failure = Failure {
            operation: export::operation(request),
            error: operation.error.clone(),
            cause,
            underlying_cause: None,
            evidence,
            next: next_check(operation.traffic, cause).to_owned(),
        };
        if let Some(lost) = operation.lost
            && operation.outcome != Outcome::ErrorStatus
        {
            let since = duration(seconds(lost, operation.ended));
            let outage = format!("the client had been without a connection for {since}");
            failure.evidence.insert(0, outage);
            failure.cause = Cause::CouldNotReconnect;
            failure.underlying_cause = Some(cause);
        }
        failure
    }

    fn without_pod(&self, request: &Operation) -> Finding {
        let mut pods = self.timeline.pods();
        if self.lacked_ready_pod(request.started, pods.clone()) {
            let evidence = "the slices listed no pod as ready".to_owned();
            return (Cause::NoEndpoint, vec![evidence]);
        }
        let node = self.client_node;
        let had_route =
            pods.any(|pod| pod.is_routed_at(node, self.pool, request.connection.opened));
        if self.through_service && !request.connected && !had_route {
            let evidence = format!("{node} sent to no pod at the time");
            return (Cause::NoEndpoint, vec![evidence]);
        }
        let retiring = self.timeline.pods().filter(|pod| {
            let had_left = pod.gone.is_some_and(|at| at + self.lag < request.started);
            pod.deleted.is_some_and(|at| at <= request.ended) && !had_left
        });
        let others = match &retiring.map(|pod| &pod.id.name).collect_vec()[..] {
            [] => "no pod was retiring at the time".to_owned(),
            pods => format!("retiring at the time: {}", names(pods)),
        };
        let evidence = "neither conntrack nor a header names the pod".to_owned();
        (Cause::Unknown, vec![evidence, others])
    }

    fn with_pod(&self, request: &Request, pod: &Life) -> Finding {
        // A repeated SYN that is drawn anew can reach a pod long after the connection was opened.
        let was_redrawn = !request.operation.connected && !request.tried_before.is_empty();
        let request = &request.operation;
        let deleted = pod.deleted.filter(|&at| at <= request.ended + WATCH_LAG);
        let cutting_exit = self.cutting_exit(request, pod);
        let (cause, detail) = match (deleted, cutting_exit) {
            (None, None) => return self.in_service(request, pod),
            (Some(at), _) if was_redrawn || self.reached_late(request, pod, at) => {
                self.late(request, pod)
            }
            _ => self.in_flight(request, pod, cutting_exit),
        };
        let deletion = deleted.map(|at| {
            let when = since_opening(request, at);
            format!("{} was deleted {when}", pod.id.name)
        });
        let exit = cutting_exit.or_else(|| self.serving_exit(request, pod));
        let exit = exit.map(|exit| self.describe_exit(pod, exit));
        let evidence = itertools::chain!(deletion, detail, exit);
        (cause, evidence.collect())
    }

    /// A new connection reached a pod that had been deleted.
    fn late(&self, request: &Operation, pod: &Life) -> Finding {
        if request.traffic == Traffic::Direct {
            return (Cause::Unknown, Vec::new());
        }
        let node = self.client_node;
        let opened = request.connection.opened;
        let unrouted = pod.unrouted(node, self.pool);
        let routing = match unrouted.map(|at| since_opening(request, at.middle())) {
            Some(when) => format!("{node} stopped sending to it {when}"),
            None => format!("{node} was not seen to stop sending to it"),
        };
        // An ingress has routing of its own, of which the client's node says nothing.
        if self.through_service && unrouted.is_some_and(|at| at.latest + WATCH_LAG < opened) {
            return (Cause::Unknown, vec![routing]);
        }
        let is_local = self.through_service && self.pool == Pool::Local;
        let pool = self
            .timeline
            .pods()
            .filter(|other| !is_local || other.may_join(node, self.pool));
        if self.lacked_ready_pod(opened, pool) {
            let place = if is_local {
                format!(" on {node}")
            } else {
                String::new()
            };
            let evidence =
                format!("no other pod{place} was ready, so it served as the last resort");
            return (Cause::NoEndpoint, vec![evidence]);
        }
        (Cause::RoutingLagged, vec![routing])
    }

    /// The pod was stopping, and no change of routing would have spared the request.
    fn in_flight(&self, request: &Operation, pod: &Life, exit: Option<&Exit>) -> Finding {
        if !was_cut(request) {
            return (Cause::Unknown, Vec::new());
        }
        let cause = match exit {
            Some(exit) if self.timeline.is_forced(pod, exit) => Cause::Killed,
            Some(_) => Cause::ExitedWithWork,
            // A pod that the API lost before its last status has no exit to show.
            None if pod.exits.is_empty() && pod.gone.is_some() => Cause::ExitedWithWork,
            None => Cause::Unknown,
        };
        let lasted = duration(seconds(request.started, request.ended));
        let evidence = format!("the request had been in its hands for {lasted}");
        (cause, vec![evidence])
    }

    /// The pod was not stopping.
    fn in_service(&self, request: &Operation, pod: &Life) -> Finding {
        let name = &pod.id.name;
        let first = self.first_accepted.get(&pod.id.uid);
        let unproven = first.is_none_or(|&first| first > request.started);
        // A paused Deployment may start pods of the old template too.
        let ready = pod.ready.filter(|&ready| ready > self.started);
        let age = ready.map(|ready| seconds(ready, request.started));
        let Some(age) = age.filter(|&age| unproven || age < WARM_UP_SECONDS) else {
            let evidence = format!("{name} was neither starting nor retiring");
            return (Cause::Unknown, vec![evidence]);
        };
        let when = relative(-age, "this request");
        let ready = format!("{name} was seen to turn ready {when}");
        let answer = match first.map(|&first| seconds(request.started, first)) {
            None => "it accepted no request during the drill".to_owned(),
            Some(gap) => format!("it first accepted a request {}", relative(gap, "this one")),
        };
        (Cause::ReadyTooEarly, vec![ready, answer])
    }

    /// Whether it was a new connection to a retiring pod, which an earlier change of routing would have spared.
    fn reached_late(&self, request: &Operation, pod: &Life, deleted: Timestamp) -> bool {
        if !request.connected {
            return deleted <= request.started + WATCH_LAG;
        }
        let is_new =
            request.traffic != Traffic::Slow && request.connection.opened >= request.started;
        // One that outlasted the routing was in flight, as any other.
        let unrouted = pod.unrouted(self.client_node, self.pool);
        let outlasted = request.outcome != Outcome::ErrorStatus
            && unrouted.is_some_and(|at| (request.started..request.ended).contains(&at.latest));
        is_new && deleted <= request.started && !outlasted
    }

    /// Whether none of these pods was ready, at some moment that the routing may have followed.
    fn lacked_ready_pod<'a>(
        &self,
        at: Timestamp,
        pods: impl Iterator<Item = &'a Life> + Clone,
    ) -> bool {
        let until = at - self.lag;
        let since = until - WATCH_LAG;
        let changes = pods.clone().flat_map(|pod| &pod.listings).map(|l| l.at);
        let nearby = changes.filter(|change| (since..=until).contains(change));
        // Nothing is known of the time before the first listing.
        let firsts = self.timeline.pods().filter_map(|pod| pod.listings.first());
        let begun = firsts.map(|listing| listing.at).min().unwrap_or(since);
        let mut moments = nearby.chain([since, until]).map(|moment| moment.max(begun));
        moments.any(|moment| !pods.clone().any(|pod| pod.is_ready_at(moment)))
    }

    /// Of several containers, the one that ended with the request, or else the one that serves.
    fn cutting_exit<'a>(&self, request: &Operation, pod: &'a Life) -> Option<&'a Exit> {
        let overlapping = pod.exits.iter().filter(|exit| {
            exit.at.earliest <= request.ended + WATCH_LAG
                && request.connection.opened <= exit.at.latest
        });
        let nearest = overlapping.min_by_key(|exit| (distance(request, exit), !self.serves(exit)));
        nearest.filter(|_| was_cut(request))
    }

    fn serving_exit<'a>(&self, request: &Operation, pod: &'a Life) -> Option<&'a Exit> {
        let own = pod.exits.iter().filter(|exit| self.serves(exit));
        own.min_by_key(|exit| distance(request, exit))
    }

    fn serves(&self, exit: &Exit) -> bool {
        exit.status.container == self.timeline.subject.serving()
    }

    fn describe_exit(&self, pod: &Life, exit: &Exit) -> String {
        let how = match self.timeline.is_forced(pod, exit) {
            true => "was killed at the end of its grace period".to_owned(),
            false => format!("exited with code {}", exit.status.code),
        };
        let when = pod.deleted.map_or_else(String::new, |deleted| {
            let from = duration(seconds(deleted, exit.at.earliest));
            let to = duration(seconds(deleted, exit.at.latest));
            format!(", between {from} and {to} after the deletion")
        });
        format!("{} {how}{when}", exit.status.container)
    }
}

fn was_cut(request: &Operation) -> bool {
    request.connected && matches!(request.outcome, Outcome::Reset | Outcome::Timeout)
}

/// From the request's end to the nearest time at which the container may have exited.
fn distance(request: &Operation, exit: &Exit) -> SignedDuration {
    let nearest = request.ended.max(exit.at.earliest).min(exit.at.latest);
    request.ended.duration_since(nearest).abs()
}

fn since_opening(request: &Operation, at: Timestamp) -> String {
    let gap = seconds(request.connection.opened, at);
    relative(gap, "the connection was opened")
}

fn relative(gap: f64, event: &str) -> String {
    let side = if gap < 0.0 { "before" } else { "after" };
    format!("{} {side} {event}", duration(gap.abs()))
}

fn next_check(traffic: Traffic, cause: Cause) -> &'static str {
    if traffic == Traffic::Direct {
        return "This went to the pod's own address, around the Service. It only shows when the pod itself answered.";
    }
    match cause {
        Cause::RoutingLagged => {
            "Keep the pod answering until routing has moved on: give it the advised preStop delay."
        }
        Cause::ExitedWithWork => {
            "Check that SIGTERM reaches the process, and that it finishes its requests before it exits."
        }
        Cause::Killed => {
            "Check that the process acts on SIGTERM, and that the grace period covers its longest request."
        }
        Cause::NoEndpoint => {
            "Keep a ready pod throughout: add a replica, or allow a surge with maxUnavailable 0."
        }
        Cause::ReadyTooEarly => {
            "Make the readiness probe ask for what clients ask for, and pass only when that works."
        }
        Cause::CouldNotReconnect | Cause::Unknown => {
            "Look for the request's X-Sluice-Operation header in the logs of the application and of what is in front of it."
        }
    }
}
