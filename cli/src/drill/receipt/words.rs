//! How the summary and the page name things.

use sluice_proto::drill::{Outcome, Traffic};

use super::format::{Cause, Conditions, Container, Ending, Failure};

pub fn title(failure: &Failure) -> String {
    let own = cause(failure.cause);
    match (failure.operation.traffic, failure.underlying_cause) {
        (Traffic::Direct, _) => format!("Direct, a lower-layer check only: {own}"),
        (_, Some(underlying)) => format!("{own}. {}", cause(underlying)),
        (_, None) => own.to_owned(),
    }
}

fn cause(cause: Cause) -> &'static str {
    match cause {
        Cause::RoutingLagged => "Routing lagged: a new request reached a retiring pod",
        Cause::ExitedWithWork => "The process exited with work in hand",
        Cause::Killed => "The process was killed at the end of its grace period",
        Cause::CouldNotReconnect => "A persistent client could not reconnect",
        Cause::NoEndpoint => "No endpoint was ready",
        Cause::ReadyTooEarly => "A new pod was ready before it could answer",
        Cause::Unknown => "The cause is unknown",
    }
}

pub fn ending(ending: Ending) -> &'static str {
    match ending {
        Ending::Completed => "completed",
        Ending::Paused => "PAUSED by the drill",
        Ending::Stalled => "stalled",
        Ending::Superseded => "superseded",
        Ending::Interrupted => "interrupted",
        Ending::TimedOut => "timed out",
        Ending::Broken => "the drill broke off",
    }
}

pub fn traffic(traffic: Traffic) -> &'static str {
    match traffic {
        Traffic::Short => "short",
        Traffic::Slow => "slow",
        Traffic::Persistent => "persistent",
        Traffic::Direct => "direct",
    }
}

pub fn outcome(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Accepted => "accepted",
        Outcome::Retried => "retried",
        Outcome::Reset => "reset",
        Outcome::Refused => "refused",
        Outcome::Unreachable => "unreachable",
        Outcome::Timeout => "timed out",
        Outcome::ErrorStatus => "answered with an error",
        Outcome::Invalid => "not understood",
    }
}

pub fn hook(container: &Container) -> String {
    match (&container.pre_stop, container.pre_stop_seconds) {
        (None, _) => "no preStop hook".to_owned(),
        (Some(_), Some(seconds)) => format!("preStop sleeps {seconds} s"),
        (Some(kind), None) => format!("a preStop {kind} of unknown length"),
    }
}

pub fn listing(conditions: Option<Conditions>) -> String {
    let Some(conditions) = conditions else {
        return "not listed".to_owned();
    };
    let all = [
        ("ready", conditions.ready),
        ("serving", conditions.serving),
        ("terminating", conditions.terminating),
    ];
    let word = |(name, holds): (&str, bool)| format!("{}{name}", if holds { "" } else { "not " });
    all.map(word).join(", ")
}
