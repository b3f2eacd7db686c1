//! Asks kube-proxy's health port in which families it has synced.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::SERVER;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use jiff::Timestamp;
use serde_json::Value;
use sluice_proto::netlink::Family;

use crate::observe::ip_family;
use crate::serve::SERVER_NAME;

const PATIENCE: Duration = Duration::from_secs(1);
const BODY_BYTES: usize = 64 << 10;

pub async fn synced_families(address: SocketAddr) -> Vec<Family> {
    let answer = tokio::time::timeout(PATIENCE, ask(address)).await;
    let body = answer.ok().flatten().unwrap_or_default();
    let families = Family::ALL.into_iter();
    families
        .filter(|&family| has_synced(&body, family))
        .collect()
}

/// `None` also if another agent answers.
async fn ask(mut address: SocketAddr) -> Option<Value> {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = client.get(format!("http://{address}/healthz").parse().ok()?);
    let (head, body) = response.await.ok()?.into_parts();
    let server = head.headers.get(SERVER);
    if server.is_some_and(|server| server == SERVER_NAME) {
        return None;
    }
    let body = Limited::new(body, BODY_BYTES).collect().await.ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}

/// Before its first sync kube-proxy is healthy, and its outer `lastUpdated` is the present.
fn has_synced(health: &Value, family: Family) -> bool {
    let status = &health["status"][ip_family(family)];
    let updated = status["lastUpdated"].as_str().unwrap_or_default();
    let updated = updated.parse::<Timestamp>();
    status["healthy"] == true && updated.is_ok_and(|time| time > Timestamp::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_familys_own_time_shows_a_sync() {
        let now = "2026-01-02T03:04:05Z";
        let ipv4 = |time, healthy| {
            let status = json!({ "lastUpdated": time, "healthy": healthy });
            json!({ "lastUpdated": now, "status": { "IPv4": status } })
        };
        for (body, synced) in [
            (ipv4(now, true), true),
            (ipv4(now, false), false),
            (ipv4("0001-01-01T00:00:00Z", true), false),
            (ipv4("x", true), false),
            (json!({ "lastUpdated": now, "healthy": true }), false),
            (json!("ok"), false),
        ] {
            assert_eq!(has_synced(&body, Family::Ip), synced, "{body}");
            assert!(!has_synced(&body, Family::Ip6), "{body}");
        }
    }
}
