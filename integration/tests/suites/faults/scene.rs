//! The stage of most faults: one agent, and a Service under a steady flow of new connections.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_integration::{
    Bed, Launch, Pod, Program, Proxy, Served, Service, Slice, Steady, wait_for,
};

use super::listing::Listing;

/// How long damage to the table may cost connections. An agent under attack repairs once a
/// second, and the rest is for a busy machine.
pub const REPAIR: Duration = Duration::from_secs(5);

pub fn sluice() -> Launch {
    Launch::of(Program::Sluice)
}

pub fn kube_proxy(mode: &str) -> Launch {
    Launch::of(Program::KubeProxy).config(json!({
        "mode": mode,
        "iptables": {"minSyncPeriod": "1ms", "localhostNodePorts": false},
    }))
}

pub struct Scene {
    steady: Option<Steady>,
    /// On the agent's node. The steady flow has a client of its own.
    pub client: Pod,
    caller: Pod,
    pub near: Pod,
    pub far: Pod,
    /// Has both backends, and gets the steady flow.
    pub web: Served,
    /// Has one backend at a time, and so shows whether changes apply.
    pub moving: Served,
    is_far: Cell<bool>,
    pub bed: Bed,
}

impl Scene {
    pub fn start() -> Self {
        Self::on(Bed::without_proxies(), &sluice())
    }

    /// Starts the agent on node `a`.
    pub fn on(bed: Bed, launch: &Launch) -> Self {
        let ([client, caller, near], far) =
            (bed.a.pods(["client", "caller", "near"]), bed.b.pod("far"));
        bed.spawn_proxy(&bed.a, launch);
        let mut scene = Self {
            steady: None,
            web: bed.serve(&Service::new("web"), [near.endpoint(), far.endpoint()]),
            moving: bed.serve(&Service::new("moving"), [near.endpoint()]),
            is_far: Cell::new(false),
            client,
            caller,
            near,
            far,
            bed,
        };
        scene.start_traffic();
        scene
    }

    pub fn agent(&self) -> Arc<Proxy> {
        self.bed.proxy(&self.bed.a)
    }

    pub fn listing(&self) -> Listing {
        Listing::read(&self.bed.a)
    }

    /// Waits until the tables are as they were, but for the order of slots.
    #[track_caller]
    pub fn wait_for_listing(&self, expected: &Listing) {
        wait_for("the tables to be right", || {
            self.listing().matches(expected)
        });
    }

    /// Gives `moving` its other backend, and waits for nothing.
    pub fn write_change(&self) {
        self.is_far.set(!self.is_far.get());
        let slice = Slice::new(self.moving.name(), [self.backend().endpoint()]);
        self.bed.api.put_slice(&slice);
    }

    /// The backend that the API server has for `moving`.
    pub fn backend(&self) -> &Pod {
        if self.is_far.get() {
            &self.far
        } else {
            &self.near
        }
    }

    #[track_caller]
    pub fn assert_caught_up(&self) {
        self.bed.sync();
        self.client
            .assert_reaches(&self.moving.cluster_ip(), &[self.backend()]);
    }

    #[track_caller]
    pub fn assert_follows_changes(&self) {
        self.write_change();
        self.assert_caught_up();
    }

    /// Lets this many connections pass.
    #[track_caller]
    pub fn pass(&self, connections: usize) {
        let steady = self.steady.as_ref().expect("traffic");
        steady.wait_for_more(connections);
    }

    pub fn start_traffic(&mut self) {
        self.steady = Some(Steady::start(&self.caller, &self.web.cluster_ip()));
        self.pass(1);
    }

    /// Ends the steady flow, and asserts that none of its connections failed.
    #[track_caller]
    pub fn stop_traffic(&mut self) {
        self.pass(30);
        let steady = self.steady.take().expect("traffic");
        steady.stop().assert_no_failures();
    }

    /// Runs a fault that may cost connections for [`REPAIR`]. It has to wait for the repair itself.
    #[track_caller]
    pub fn excusing(&self, fault: impl FnOnce()) {
        let steady = self.steady.as_ref().expect("traffic");
        self.pass(12);
        steady.take().assert_no_failures();
        let began = Instant::now();
        fault();
        // The connection that was under way may be one of the victims.
        self.pass(1);
        steady.take().assert_recovered_within(REPAIR, began);
    }
}
