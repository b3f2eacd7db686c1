//! Kubernetes Events, with kube-proxy's reasons where it has any. They are a courtesy: the log has it all too.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_engine::problems::describe;
use sluice_engine::routing::ObjectName;
use sluice_engine::watch::Warning;
use tokio::sync::mpsc;
use tracing::debug;

use crate::cluster::{Client, Error};
use crate::config::Config;
use crate::observe::Health;

pub const BACKLOG: usize = 64;
const ATTEMPTS: u32 = 12;
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub enum Subject {
    Node,
    Service(ObjectName),
    Slice(ObjectName),
}

#[derive(Debug)]
struct Event {
    subject: Subject,
    /// `kubectl describe` shows an object's Event only if it has this.
    uid: Option<String>,
    kind: &'static str,
    reason: &'static str,
    action: &'static str,
    note: String,
    time: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Recorder(mpsc::Sender<Event>);

impl Recorder {
    /// Records that the agent is starting.
    pub fn start(client: Client, config: Arc<Config>, health: Arc<Health>) -> Self {
        let (sender, mut events) = mpsc::channel::<Event>(BACKLOG);
        tokio::spawn(async move {
            health.start_is_over().await;
            while let Some(event) = events.recv().await {
                deliver(&event, &client, &config).await;
            }
        });
        let recorder = Self(sender);
        recorder.record(Event {
            subject: Subject::Node,
            uid: None,
            kind: "Normal",
            reason: "Starting",
            action: "StartKubeProxy",
            note: format!("Sluice {}", env!("CARGO_PKG_VERSION")),
            time: Timestamp::now(),
        });
        recorder
    }

    pub fn warn(&self, subject: Subject, reason: &'static str, note: String) {
        self.record(Event {
            subject,
            uid: None,
            kind: "Warning",
            reason,
            action: "Listen",
            note,
            time: Timestamp::now(),
        });
    }

    pub async fn record_warnings(self, mut warnings: mpsc::Receiver<(ObjectName, Warning)>) {
        while let Some((name, Warning { kind, uid, note })) = warnings.recv().await {
            self.record(Event {
                subject: match kind {
                    "EndpointSlice" => Subject::Slice(name),
                    _ => Subject::Service(name),
                },
                uid: Some(uid),
                kind: "Warning",
                reason: "InvalidAnnotation",
                action: "Sync",
                note,
                time: Timestamp::now(),
            });
        }
    }

    fn record(&self, event: Event) {
        if let Err(error) = self.0.try_send(event) {
            debug!("dropped the Event {}", error.into_inner().reason);
        }
    }
}

async fn deliver(event: &Event, client: &Client, config: &Config) {
    let (namespace, object) = event.object(&config.node_name);
    let path = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
    for attempt in 0..ATTEMPTS {
        let Err(error) = client.post(&path, &object).await else {
            return;
        };
        debug!(
            "cannot record the Event {}: {}",
            event.reason,
            describe(&error)
        );
        let Some(pause) = pause(&error, attempt) else {
            return;
        };
        // Many nodes may have been refused in the same moment.
        tokio::time::sleep(pause.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
    }
}

/// `None` if another attempt is of no use. A 409 means that an earlier one has arrived.
fn pause(error: &Error, attempt: u32) -> Option<Duration> {
    let backoff = Duration::from_secs(1 << attempt).min(LONGEST_BACKOFF);
    let Error::Refused {
        code, retry_after, ..
    } = error
    else {
        return Some(backoff);
    };
    let may_pass = matches!(
        *code,
        StatusCode::UNAUTHORIZED | StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS
    );
    let asked = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
    (may_pass || code.is_server_error()).then_some(backoff.max(asked))
}

impl Event {
    /// The object, and its namespace.
    fn object<'a>(&'a self, node: &'a str) -> (&'a str, Value) {
        let (namespace, name) = match &self.subject {
            Subject::Node => ("default", node),
            Subject::Service(object) | Subject::Slice(object) => object.parts(),
        };
        let regarding = match self.subject {
            // `kubectl describe node` looks for the name as the UID.
            Subject::Node => json!({ "kind": "Node", "name": name, "uid": name }),
            Subject::Service(_) => {
                json!({ "kind": "Service", "namespace": namespace, "name": name, "uid": self.uid })
            }
            Subject::Slice(_) => json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "namespace": namespace, "name": name, "uid": self.uid,
            }),
        };
        // Names and instances are limited to 253 and 128 bytes.
        let stem = format!("{name:.200}");
        let stem = stem.trim_end_matches(['.', '-']);
        let name = format!("{stem}.{:x}", self.time.as_nanosecond());
        let object = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": { "name": name },
            "eventTime": format!("{:.6}", self.time),
            "reportingController": "sluice",
            "reportingInstance": format!("sluice-{node:.120}"),
            "regarding": regarding,
            "type": self.kind,
            "reason": self.reason,
            "action": self.action,
            "note": self.note,
        });
        (namespace, object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_that_may_pass_is_tried_again() {
        for (code, retry_after, attempt, expected) in [
            (429, None, 0, Some(1)),
            (429, Some(7), 0, Some(7)),
            (429, Some(1), 3, Some(8)),
            (429, Some(u64::MAX), 0, Some(300)),
            (503, None, ATTEMPTS - 1, Some(30)),
            (401, None, 0, Some(1)),
            (403, None, 0, None),
            (409, None, 1, None),
        ] {
            let error = Error::Refused {
                code: StatusCode::from_u16(code).unwrap(),
                message: String::new(),
                retry_after: retry_after.map(Duration::from_secs),
            };
            let expected = expected.map(Duration::from_secs);
            assert_eq!(pause(&error, attempt), expected, "{code}");
        }
    }
}
