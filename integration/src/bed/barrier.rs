//! Finds out, from outside, that a proxy has applied everything written so far.
//!
//! A watch delivers its events in order. So once a marker that was written last
//! has taken effect, everything written before it to the same resource has too, but for
//! the later steps of a large update.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use sluice_proto::admin;

use super::proxy::{Program, Proxy};
use crate::api::{Api, Endpoint, Resource, Service, Slice};
use crate::network::{Family, Host};
use crate::traffic::{Frontend, Outcome, Protocol};
use crate::wait::{eventually_eq, wait_within};

const NAME: &str = "barrier";

/// The marker for Services and EndpointSlices.
///
/// Each round moves a Service to a new port and its endpoint to a new listener.
/// A connection succeeds only when both moves are in the kernel.
#[derive(Default)]
pub struct Barrier {
    rounds: AtomicU16,
}

impl Barrier {
    #[track_caller]
    pub fn pass(&self, api: &Api, gateway: &Host, proxies: &[&Proxy]) {
        let port = 1000 + self.rounds.fetch_add(1, Ordering::Relaxed) % 30_000;
        let bind = |ip| gateway.netns.enter(|| TcpListener::bind((ip, port)));
        let _listeners = gateway.ips.both().map(|ip| bind(ip).expect("a free port"));

        // TCP alone: a UDP port would start conntrack clean-ups that the test did not ask for.
        let ports = json!([{"name": "tcp", "port": port}]);
        let marker = api.put_service(&Service::new(NAME).spec(json!({"ports": ports})));
        api.put_slice(&Slice::new(NAME, [Endpoint::at(gateway.ips)]).with(json!({"ports": ports})));
        for proxy in proxies {
            wait_for_connection(proxy, &marker.cluster_ip());
        }
    }
}

#[track_caller]
fn wait_for_connection(proxy: &Proxy, marker: &Frontend) {
    let what = format!("the proxy on {} to catch up", proxy.node.name);
    for target in Family::BOTH.map(|family| marker.target(family, Protocol::Tcp)) {
        wait_within(Duration::from_secs(60), &what, || -> Result<(), Outcome> {
            proxy.assert_running();
            proxy
                .node
                .flow(target)
                .connect_within(Duration::from_millis(20))
        });
    }
}

/// kube-proxy and the released agent write each update whole.
#[track_caller]
pub fn wait_for_last_step(proxy: &Proxy) {
    if proxy.program == Program::Sluice {
        eventually_eq("applied", Value::Bool(true), || {
            proxy.get(admin::PORT, "/v1/endpoints/192.0.2.1").json()["applied"].take()
        });
    }
}

/// The marker for the Node: a taint that comes and goes, and shows in `/healthz`.
#[track_caller]
pub fn pass_node(api: &Api, proxy: &Proxy) {
    let path = Resource::Nodes.named(&proxy.node.name);
    let original = api.get(&path)["spec"]["taints"].take();
    let marker = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    for (taints, eligible) in [(marker, false), (original, true)] {
        api.patch(&path, &json!({"spec": {"taints": taints}}));
        eventually_eq("nodeEligible", Value::Bool(eligible), || {
            proxy.health("/healthz").json()["nodeEligible"].take()
        });
    }
}
