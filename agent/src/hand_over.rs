//! What `--hand-over` does between SIGTERM and the exit.
//!
//! A table without an agent shadows the next proxy with frozen endpoints, and a
//! node without any table is cut off. So the agent keeps working until someone
//! else does, and removes its table only for a proxy of another kind.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::SERVER;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

use crate::kernel::lock::Lock;
use crate::preflight::has_kube_proxy_rules;
use crate::report::{Health, NEVER, SERVER_NAME};

const POLL: Duration = Duration::from_millis(250);
const BODY_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heir {
    /// Another agent is standing by, and will adopt the table.
    Agent,
    OtherProxy,
}

pub async fn await_heir(lock: &Lock, health: &Health, address: SocketAddr) -> Heir {
    loop {
        // First, so that an agent that was told to stop with this one has gone.
        tokio::time::sleep(POLL).await;
        if lock.is_awaited() {
            return Heir::Agent;
        }
        // Load balancers probe the port, so it is not given up without cause.
        if has_kube_proxy_rules() {
            health.release_port();
        }
        let answer = tokio::time::timeout(POLL * 4, other_proxys_health(address)).await;
        if answer.ok().flatten().is_some_and(|body| has_synced(&body)) {
            return Heir::OtherProxy;
        }
    }
}

/// Rules alone prove nothing: they may be what kube-proxy left behind long ago.
async fn other_proxys_health(mut address: SocketAddr) -> Option<Value> {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = client.get(format!("http://{address}/healthz").parse().ok()?);
    let (head, body) = response.await.ok()?.into_parts();
    if head
        .headers
        .get(SERVER)
        .is_some_and(|server| server == SERVER_NAME)
    {
        return None;
    }
    let body = Limited::new(body, BODY_BYTES).collect().await.ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}

/// kube-proxy is healthy before its first sync, so only the times tell.
fn has_synced(health: &Value) -> bool {
    let synced = |part: &Value| {
        // Only the date is compared: older releases write the rest in another form.
        let time = part["lastUpdated"].as_str();
        time.is_some_and(|time| time.get(..10) != NEVER.get(..10)) && part["healthy"] != false
    };
    match health["status"].as_object() {
        Some(families) => !families.is_empty() && families.values().all(synced),
        None => synced(health),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_proxy_serves_once_every_family_has_synced() {
        let now = "2026-01-02T03:04:05Z";
        let at = |time, healthy| json!({ "lastUpdated": time, "healthy": healthy });
        let both = |v4, v6| json!({ "lastUpdated": now, "status": { "IPv4": v4, "IPv6": v6 } });
        for (body, synced) in [
            (both(at(now, true), at(now, true)), true),
            (both(at(now, true), at(NEVER, true)), false),
            (both(at(now, false), at(now, true)), false),
            (
                json!({ "lastUpdated": "2026-01-02 03:04:05 +0000 UTC" }),
                true,
            ),
            (
                json!({ "lastUpdated": "0001-01-01 00:00:00 +0000 UTC" }),
                false,
            ),
            (json!("ok"), false),
        ] {
            assert_eq!(has_synced(&body), synced, "{body}");
        }
    }
}
