//! Whether the traffic works, and tests the Deployment, before any rollout.

use std::time::Duration;

use jiff::Timestamp;
use sluice_proto::drill::{Operation, Outcome, Traffic};

use super::requests::Requests;
use super::timeline::Timeline;
use crate::clock::seconds;
use crate::drill::options::Options;
use crate::drill::receipt::format::Role;
use crate::summary::duration;

const CALM_SECONDS: f64 = 2.0;

/// On top of the time that one request may take.
const PATIENCE: Duration = Duration::from_secs(15);

/// The client sends a slow request no more often, so a quicker one leaves the pod's hands empty.
const SLOW_SECONDS: f64 = 1.0;

pub struct Baseline<'a> {
    pub options: &'a Options,
    pub requests: &'a Requests,
    pub timeline: &'a Timeline,
    pub started: Timestamp,
    pub slow_ones_placed: bool,
}

impl Baseline<'_> {
    /// `None` while it is open.
    pub fn verdict(&self, now: Timestamp) -> Option<Result<(), String>> {
        let overdue = now >= self.started + PATIENCE + self.options.patience;
        let refusal = |why| Err(format!("no rollout was begun: {why}"));
        if let Some(why) = self.hasty_slow_path() {
            return Some(refusal(why));
        }
        match self.trouble().or_else(|| self.detour()) {
            Some(why) => overdue.then(|| refusal(why)),
            None => (self.slow_ones_placed || overdue).then_some(Ok(())),
        }
    }

    /// A request that hangs is no failure yet, so calm counts only up to the oldest one.
    fn trouble(&self) -> Option<String> {
        let failure = self.requests.last_failure();
        let since = failure.map_or(self.started, |failure| failure.ended);
        let until = self.requests.answered_until.unwrap_or(since);
        let is_answered = self.accepted(Traffic::Short).any(|o| o.started > since);
        if is_answered && seconds(since, until) >= CALM_SECONDS {
            return None;
        }
        let Some(failure) = failure else {
            return Some("no request has been answered".to_owned());
        };
        let status = failure.status.map(|code| format!("the status is {code}"));
        let what = failure.error.clone().or(status).unwrap_or_default();
        let flag = match failure.traffic {
            Traffic::Slow => " for --slow-path",
            _ => "",
        };
        let address = failure.connection.destination;
        Some(format!(
            "requests fail as it is: {what}{flag}, at {address}"
        ))
    }

    /// Traffic that something else answers would pass any rollout.
    fn detour(&self) -> Option<String> {
        let answers = || self.accepted(Traffic::Short);
        let history = &self.timeline.history;
        let pods = || answers().filter_map(|answer| self.requests.pod_of(answer, history));
        if pods().any(|pod| self.timeline.role(pod) == Role::Old) {
            return None;
        }
        let last = answers().last()?;
        let redirected = answers().all(|answer| answer.status >= Some(300));
        match (&self.options.pod_header, pods().next()) {
            (_, Some(other)) => Some(format!(
                "no request reaches the Deployment: {} answers",
                other.id.name
            )),
            _ if redirected && self.options.url.is_some() => Some(format!(
                "--url answers with the redirect {}: give the URL that it leads to",
                last.status.unwrap_or_default()
            )),
            (Some(header), None) => Some(match &last.pod_header {
                Some(value) => {
                    format!("the header {header} is {value:?}, which is no pod of the Deployment")
                }
                None => format!("the answers have no header {header}"),
            }),
            (None, None) => None,
        }
    }

    fn hasty_slow_path(&self) -> Option<String> {
        let slow = self.accepted(Traffic::Slow);
        let longest = slow.map(|o| seconds(o.started, o.ended)).reduce(f64::max)?;
        let took = duration(longest);
        let why = format!("--slow-path answers in {took}, and must take a second or more");
        (longest < SLOW_SECONDS).then_some(why)
    }

    fn accepted(&self, traffic: Traffic) -> impl Iterator<Item = &Operation> {
        let all = self.requests.all.iter();
        all.filter(move |o| o.traffic == traffic && o.outcome == Outcome::Accepted)
    }
}
