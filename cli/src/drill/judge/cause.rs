//! Why a request failed, with the evidence and the next thing to check.

use std::collections::HashMap;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use sluice_proto::drill::{self, Outcome, Traffic};

use crate::clock::seconds;
use crate::drill::receipt::format::{Cause, Exit, Failure, Lane, Operation};
use crate::summary::{duration, names};

/// The plugin's watch can hear of a change this much later than a kubelet or an agent.
const WATCH_LAG: SignedDuration = SignedDuration::from_secs(1);

/// For so long after it turned ready, a pod's failures count as a cold start.
const WARM_UP_SECONDS: f64 = 5.0;

pub struct Scene<'a> {
    pub lanes: &'a [Lane],
    pub started: Timestamp,
    pub client_node: &'a str,
    pub through_service: bool,
    /// The container's name.
    pub serving: &'a str,
    /// That of `--slow-routing`.
    pub lag: SignedDuration,
    /// By UID: when the first request began that the pod accepted.
    pub first_accepted: HashMap<String, Timestamp>,
}

type Finding = (Cause, Vec<String>);

impl Scene<'_> {
    pub fn explain(
        &self,
        request: &drill::Operation,
        operation: Operation,
        pod: Option<&Lane>,
    ) -> Failure {
        let (cause, mut evidence) = match pod {
            None => self.without_pod(request),
            Some(pod) => self.with_pod(request, pod),
        };
        let lost = request
            .lost
            .filter(|_| request.outcome != Outcome::ErrorStatus);
        if let Some(lost) = lost {
            let since = duration(seconds(lost, request.ended));
            evidence.insert(
                0,
                format!("the client had been without a connection for {since}"),
            );
        }
        let next = match request.traffic {
            Traffic::Direct => {
                "This went to the pod's own address, around the Service. It only shows when the pod itself answered."
            }
            _ => next_check(cause),
        };
        Failure {
            operation,
            error: request.error.clone(),
            cause: lost.map_or(cause, |_| Cause::CouldNotReconnect),
            underlying_cause: lost.map(|_| cause),
            evidence,
            next: next.to_owned(),
        }
    }

    fn without_pod(&self, request: &drill::Operation) -> Finding {
        if self.lacked_endpoints(request.started, None) {
            let evidence = "the slices listed no pod as ready".to_owned();
            return (Cause::NoEndpoint, vec![evidence]);
        }
        let (node, opened) = (self.client_node, request.connection.opened);
        let is_routed = |lane: &Lane| lane.is_routed_at(node, opened);
        if self.through_service && !request.connected && !self.lanes.iter().any(is_routed) {
            return (
                Cause::NoEndpoint,
                vec![format!("{node} sent to no pod at the time")],
            );
        }
        let retiring = self.lanes.iter().filter(|lane| {
            let left = lane
                .gone
                .is_some_and(|gone| gone + self.lag < request.started);
            lane.deleted.is_some_and(|at| at <= request.ended) && !left
        });
        let retiring = retiring.map(|lane| &lane.pod.name).collect_vec();
        let others = match &retiring[..] {
            [] => "no pod was retiring at the time".to_owned(),
            pods => format!("retiring at the time: {}", names(pods)),
        };
        let evidence = "neither conntrack nor a header names the pod".to_owned();
        (Cause::Unknown, vec![evidence, others])
    }

    fn with_pod(&self, request: &drill::Operation, pod: &Lane) -> Finding {
        let deleted = pod.deleted.filter(|&at| at <= request.ended + WATCH_LAG);
        let cut = request.connected && matches!(request.outcome, Outcome::Reset | Outcome::Timeout);
        // Of several containers, the one that ended with the request, or else the one that serves.
        let exits = pod.exits.iter().sorted_by_key(|exit| {
            let nearest = request.ended.max(exit.at.earliest).min(exit.at.latest);
            (
                request.ended.duration_since(nearest).abs(),
                exit.container != self.serving,
            )
        });
        let exits = exits.collect_vec();
        let exit = exits.iter().copied().find(|exit| {
            let (begun, ended) = (request.connection.opened, request.ended + WATCH_LAG);
            exit.at.earliest <= ended && begun <= exit.at.latest
        });
        let mut evidence = Vec::from_iter(deleted.map(|at| deletion(request, pod, at)));
        let reached_late = deleted.is_some_and(|at| self.reached_late(request, pod, at));
        let cause = match exit {
            Some(exit) if cut && exit.forced && !reached_late => Cause::Killed,
            _ if reached_late && request.traffic == Traffic::Direct => Cause::Unknown,
            _ if reached_late && self.had_moved_on(request, pod) => {
                evidence.push(self.routing(request, pod));
                Cause::Unknown
            }
            _ if reached_late && self.lacked_endpoints(request.connection.opened, Some(pod)) => {
                evidence.push("no other pod was ready, so it served as the last resort".to_owned());
                Cause::NoEndpoint
            }
            _ if reached_late => {
                evidence.push(self.routing(request, pod));
                Cause::RoutingLagged
            }
            Some(_) if cut => Cause::ExitedWithWork,
            // A pod that the API lost before its last status has no exit to show.
            None if cut && deleted.is_some() && pod.exits.is_empty() && pod.gone.is_some() => {
                Cause::ExitedWithWork
            }
            _ if deleted.is_some() => Cause::Unknown,
            _ => return self.in_service(request, pod),
        };
        if cut && !reached_late {
            let lasted = duration(seconds(request.started, request.ended));
            evidence.push(format!("the request had been in its hands for {lasted}"));
        }
        let own = || {
            exits
                .iter()
                .copied()
                .find(|exit| exit.container == self.serving)
        };
        let exit = exit.filter(|_| cut).or_else(own);
        evidence.extend(exit.map(|exit| ending(exit, pod)));
        (cause, evidence)
    }

    /// Whether it was a new connection to a retiring pod, which an earlier change of routing would have spared.
    fn reached_late(&self, request: &drill::Operation, pod: &Lane, deleted: Timestamp) -> bool {
        let is_new =
            request.traffic != Traffic::Slow && request.connection.opened >= request.started;
        // One that outlasted the routing was work in hand, as any other.
        let unrouted = pod.unrouted_on(self.client_node);
        let outlasted = request.outcome != Outcome::ErrorStatus
            && unrouted.is_some_and(|at| (request.started..request.ended).contains(&at.latest));
        match request.connected {
            true => is_new && deleted <= request.started && !outlasted,
            false => deleted <= request.started + WATCH_LAG,
        }
    }

    /// An ingress has routing of its own, of which the client's node says nothing.
    fn had_moved_on(&self, request: &drill::Operation, pod: &Lane) -> bool {
        let unrouted = pod
            .unrouted_on(self.client_node)
            .filter(|_| self.through_service);
        unrouted.is_some_and(|at| at.latest + WATCH_LAG < request.connection.opened)
    }

    fn in_service(&self, request: &drill::Operation, pod: &Lane) -> Finding {
        let (name, first) = (&pod.pod.name, self.first_accepted.get(&pod.pod.uid));
        let unproven = first.is_none_or(|&first| first > request.started);
        // A paused Deployment may start pods of the old template too.
        let ready = pod.ready.filter(|&ready| ready > self.started);
        let age = ready.map(|ready| seconds(ready, request.started));
        let cold = age.filter(|&age| unproven || age < WARM_UP_SECONDS);
        let Some(age) = cold else {
            let evidence = format!("{name} was neither starting nor retiring");
            return (Cause::Unknown, vec![evidence]);
        };
        let ready = format!(
            "{name} was seen to turn ready {}",
            relative(-age, "this request")
        );
        let answer = match first.map(|&first| seconds(request.started, first)) {
            None => "it accepted no request during the drill".to_owned(),
            Some(gap) => format!("it first accepted a request {}", relative(gap, "this one")),
        };
        (Cause::ReadyTooEarly, vec![ready, answer])
    }

    fn routing(&self, request: &drill::Operation, pod: &Lane) -> String {
        let node = self.client_node;
        match pod.unrouted_on(node) {
            Some(at) => {
                let gap = seconds(request.connection.opened, at.middle());
                format!(
                    "{node} stopped sending to it {}",
                    relative(gap, "the connection was opened")
                )
            }
            None => format!("{node} was not seen to stop sending to it"),
        }
    }

    /// Whether no pod but this one was ready, at some moment that the routing may have followed.
    fn lacked_endpoints(&self, at: Timestamp, but: Option<&Lane>) -> bool {
        let others = || {
            self.lanes
                .iter()
                .filter(|l| but.is_none_or(|pod| pod.pod.uid != l.pod.uid))
        };
        let at = at - self.lag;
        let changes = others()
            .flat_map(|lane| &lane.listings)
            .map(|listing| listing.at);
        let nearby = changes.filter(|change| (at - WATCH_LAG..=at).contains(change));
        let begun = self
            .lanes
            .iter()
            .filter_map(|lane| Some(lane.listings.first()?.at))
            .min();
        let moments = nearby.chain([at - WATCH_LAG, at]);
        let mut moments = moments.map(|moment| begun.map_or(moment, |begun| moment.max(begun)));
        let was_withdrawn = |moment| but.is_none_or(|pod| !pod.is_ready_at(moment));
        moments
            .any(|moment| was_withdrawn(moment) && !others().any(|lane| lane.is_ready_at(moment)))
    }
}

fn deletion(request: &drill::Operation, pod: &Lane, deleted: Timestamp) -> String {
    let gap = seconds(request.connection.opened, deleted);
    format!(
        "{} was deleted {}",
        pod.pod.name,
        relative(gap, "the connection was opened")
    )
}

fn ending(exit: &Exit, pod: &Lane) -> String {
    let how = match exit.forced {
        true => "was killed at the end of its grace period".to_owned(),
        false => format!("exited with code {}", exit.code),
    };
    let when = pod.deleted.map_or_else(String::new, |deleted| {
        let [from, to] =
            [exit.at.earliest, exit.at.latest].map(|at| duration(seconds(deleted, at)));
        format!(", between {from} and {to} after the deletion")
    });
    format!("{} {how}{when}", exit.container)
}

fn relative(gap: f64, event: &str) -> String {
    let side = if gap < 0.0 { "before" } else { "after" };
    format!("{} {side} {event}", duration(gap.abs()))
}

fn next_check(cause: Cause) -> &'static str {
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
