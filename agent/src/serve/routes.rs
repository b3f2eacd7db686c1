//! What the health port and the metrics port answer.

use std::net::SocketAddr;
use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_proto::netlink::Family;

use super::events::Subject;
use super::http::{BindError, Handler, Response, Servers, Site, respond, verdict};
use super::port::{Port, SharedPorts};
use crate::config::Config;
use crate::kernel;
use crate::observe::{Health, Metrics, Observer, ip_family};

/// Go's zero time, which kube-proxy reports before its first sync.
const NEVER: &str = "0001-01-01T00:00:00Z";

pub async fn serve(
    servers: Servers,
    config: &Config,
    ports: &SharedPorts,
    observer: Observer,
    configz: Value,
) -> BindError {
    let site = |address: SocketAddr, purpose: &str, event| Site {
        address,
        dual_stack: true,
        purpose: purpose.to_owned(),
        event,
        hard_fail: config.bind_address_hard_fail,
    };
    let event = Some((Subject::Node, "FailedToStartProxierHealthcheck"));
    let probes_site = config
        .healthz_address
        .map(|address| site(address, "health checks", event));
    let metrics_site = config
        .metrics_address
        .map(|address| site(address, "metrics", None));
    let metrics = observer.metrics.clone();
    let configz = Arc::new(configz);
    let families = kernel::families();
    let probes = serve_if(&servers, probes_site, &ports.health, move |path| {
        probe(path, &families, &observer.health, &observer.metrics)
    });
    let information = serve_if(&servers, metrics_site, &ports.metrics, move |path| {
        inform(path, &metrics, &configz)
    });
    tokio::select! {
        error = probes => error,
        error = information => error,
    }
}

async fn serve_if(
    servers: &Servers,
    site: Option<Site>,
    port: &Port,
    handler: impl Handler,
) -> BindError {
    let Some(mut site) = site else {
        return std::future::pending().await;
    };
    loop {
        tokio::select! {
            error = servers.clone().serve(site.clone(), handler.clone()) => return error,
            () = port.until(true) => {}
        }
        port.until(false).await;
        // It is no failure that kube-proxy has taken what was left free for it.
        site.hard_fail = false;
    }
}

fn probe(path: &str, families: &[Family], health: &Health, metrics: &Metrics) -> Response {
    let state = health.state();
    let now = Timestamp::now();
    let (healthy, eligible, answers) = match path {
        "/livez" => (health.is_live(), None, &metrics.compatible.livez),
        "/healthz" => {
            let healthy = health.is_live() && state.serving;
            (healthy, Some(!state.leaving), &metrics.compatible.healthz)
        }
        _ => return not_found(),
    };
    let never = || NEVER.to_owned();
    let updated = health
        .last_updated()
        .map_or_else(never, |time| time.to_string());
    let passes = healthy && eligible.unwrap_or(true);
    let mut body = json!({
        "lastUpdated": if passes { now.to_string() } else { updated.clone() },
        "currentTime": now.to_string(),
        "healthy": healthy,
    });
    for &family in families {
        body["status"][ip_family(family)] = json!({ "lastUpdated": updated, "healthy": healthy });
    }
    if let Some(eligible) = eligible {
        body["nodeEligible"] = eligible.into();
    }
    let response = verdict(passes, &body);
    answers
        .with_label_values(&[response.status().as_str()])
        .inc();
    response
}

fn inform(path: &str, metrics: &Metrics, configz: &Value) -> Response {
    match path {
        "/metrics" => match metrics.render() {
            Ok(body) => respond(StatusCode::OK, prometheus::TEXT_FORMAT, body),
            Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        },
        "/healthz" => text(StatusCode::OK, "ok"),
        "/proxyMode" => text(StatusCode::OK, "nftables"),
        "/configz" => respond(StatusCode::OK, "application/json", configz.to_string()),
        _ => not_found(),
    }
}

fn text(status: StatusCode, body: &str) -> Response {
    respond(status, "text/plain; charset=utf-8", body.to_owned())
}

fn not_found() -> Response {
    text(StatusCode::NOT_FOUND, "not found\n")
}
