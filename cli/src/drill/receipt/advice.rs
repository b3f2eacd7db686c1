//! The advice in words, and as a patch to paste.

use serde_json::{Map, Value, json};

use super::format::{Receipt, Shutdown, Subject};
use super::words::hook;
use crate::summary::{Spread, count, duration};

impl Receipt {
    pub(super) fn advice_rows(&self) -> Vec<(&'static str, String)> {
        let advice = &self.advice;
        let gaps = Spread::of(advice.gap_seconds.iter().copied());
        let Some((gaps, shutdown)) = gaps.zip(advice.shutdown) else {
            let why = "no sample: no deletion was seen to reach the nodes, so no delay is advised";
            return vec![("Gap", why.to_owned())];
        };
        let subject = &self.subject;
        let bound = if advice.lower_bound { "at least " } else { "" };
        let worst = duration(gaps.max_seconds);
        let median = duration(gaps.p50_seconds);
        let samples = count(gaps.samples, "sample");
        let gap = format!(
            "{bound}{worst} from a deletion to the last node's commit (the worst of {samples}; median {median})"
        );
        let needs = Needs::of(subject, shutdown);
        let now = subject.containers.first().map_or(String::new(), hook);
        let delay = format!(
            "{}: {now}. That gap and a short request of {} need {bound}{} s, with a margin of {}",
            needs.delay.word(),
            duration(shutdown.short_request_seconds),
            shutdown.pre_stop_seconds,
            duration(shutdown.pre_stop_margin_seconds),
        );
        let grace = format!(
            "{}: {} s. The delay and a request of {} need {} s, with a margin of {}",
            needs.grace.word(),
            subject.grace_seconds,
            duration(shutdown.longest_request_seconds),
            needs.grace_seconds,
            duration(shutdown.grace_margin_seconds),
        );
        let mut rows = vec![
            ("Gap", gap),
            ("preStop delay", delay),
            ("Grace period", grace),
        ];
        if needs.delay == Fit::Unknown {
            let seconds = needs.delay_seconds;
            let check = format!(
                "that the hook takes {seconds} s, and add any time beyond that to the grace period"
            );
            rows.push(("Check", check));
        }
        let change = match needs.command(subject, self.settings.context.as_deref()) {
            Some(command) => command,
            None if needs.delay == Fit::Unknown => "unknown".to_owned(),
            None if advice.lower_bound => "nothing to change, for the gap that was seen".to_owned(),
            None if self.passed => "nothing to change".to_owned(),
            None => "nothing to change in these two settings".to_owned(),
        };
        rows.push(("Change", change));
        rows
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    Enough,
    TooShort,
    /// The hook does more than sleep, so a patch must not replace it.
    Unknown,
}

impl Fit {
    fn of(has: u32, needs: u32) -> Self {
        if has < needs {
            Self::TooShort
        } else {
            Self::Enough
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Enough => "enough",
            Self::TooShort => "too short",
            Self::Unknown => "unknown",
        }
    }
}

struct Needs {
    delay: Fit,
    delay_seconds: u32,
    grace: Fit,
    grace_seconds: u32,
}

impl Needs {
    fn of(subject: &Subject, shutdown: Shutdown) -> Self {
        let delay_seconds = shutdown.pre_stop_seconds;
        let present = subject
            .containers
            .first()
            .and_then(|it| it.pre_stop_seconds);
        // A delay that is longer than it need be still counts against the grace period.
        let surplus = present.unwrap_or(0).saturating_sub(delay_seconds);
        let grace_seconds = shutdown.grace_seconds.saturating_add(surplus);
        Self {
            delay: present.map_or(Fit::Unknown, |has| Fit::of(has, delay_seconds)),
            delay_seconds,
            grace: match Fit::of(subject.grace_seconds, grace_seconds) {
                Fit::Enough if present.is_none() => Fit::Unknown,
                fit => fit,
            },
            grace_seconds,
        }
    }

    /// A strategic merge patch, which finds the container by its name.
    fn patch(&self, subject: &Subject) -> Option<Value> {
        let mut pod = Map::new();
        if self.delay == Fit::TooShort {
            let mut hook = json!({"sleep": {"seconds": self.delay_seconds}});
            // A hook has one action.
            if subject.containers[0].pre_stop.as_deref() == Some("exec") {
                hook["exec"] = Value::Null;
            }
            let container = json!({"name": subject.serving(), "lifecycle": {"preStop": hook}});
            pod.insert("containers".to_owned(), json!([container]));
        }
        if self.grace == Fit::TooShort {
            let field = "terminationGracePeriodSeconds".to_owned();
            pod.insert(field, self.grace_seconds.into());
        }
        (!pod.is_empty()).then(|| json!({"spec": {"template": {"spec": pod}}}))
    }

    /// A receipt can come from anywhere, so its names are quoted.
    fn command(&self, subject: &Subject, context: Option<&str>) -> Option<String> {
        let patch = self.patch(subject)?.to_string();
        let deployment = format!("deploy/{}", subject.deployment);
        let words = [
            "kubectl",
            "patch",
            "-n",
            &subject.namespace,
            &deployment,
            "-p",
            &patch,
        ];
        let quoter = shlex::Quoter::new().allow_nul(true);
        let context = context.into_iter().flat_map(|name| ["--context", name]);
        quoter.join(words.into_iter().chain(context)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::super::format::Container;
    use super::*;

    #[test]
    fn only_what_is_too_short_is_patched() {
        let shutdown = Shutdown {
            pre_stop_seconds: 3,
            pre_stop_margin_seconds: 2.0,
            short_request_seconds: 0.0,
            grace_seconds: 9,
            grace_margin_seconds: 5.0,
            longest_request_seconds: 1.0,
        };
        let delay = |hook| json!({"containers": [{"name": "app", "lifecycle": {"preStop": hook}}]});
        let grace = |seconds| json!({"terminationGracePeriodSeconds": seconds});
        for (hook, seconds, grace_seconds, expected) in [
            (
                None,
                Some(0),
                30,
                Some(delay(json!({"sleep": {"seconds": 3}}))),
            ),
            (
                Some("exec"),
                Some(1),
                30,
                Some(delay(json!({"sleep": {"seconds": 3}, "exec": null}))),
            ),
            (Some("sleep"), Some(3), 9, None),
            (Some("sleep"), Some(3), 8, Some(grace(9))),
            (Some("sleep"), Some(28), 30, Some(grace(34))),
            (Some("httpGet"), None, 30, None),
        ] {
            let container = Container {
                name: "app".into(),
                pre_stop: hook.map(String::from),
                pre_stop_seconds: seconds,
                ..Container::default()
            };
            let subject = Subject {
                namespace: "it's; $(id)".into(),
                containers: vec![container],
                grace_seconds,
                ..Subject::default()
            };
            let command = Needs::of(&subject, shutdown).command(&subject, Some("staging"));
            let pod = command.map(|command| {
                let words = shlex::split(&command).unwrap();
                assert_eq!(words[3], subject.namespace);
                assert_eq!(words[7..], ["--context", "staging"]);
                let mut patch: Value = serde_json::from_str(&words[6]).unwrap();
                patch["spec"]["template"]["spec"].take()
            });
            assert_eq!(pod, expected, "{hook:?} {seconds:?} {grace_seconds}");
        }
    }
}
