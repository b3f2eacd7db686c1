//! A client and four backends, and what an agent says of them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use sluice_integration::{
    Bed, Host, Launch, Pod, Program, Proxy, Served, Service, eventually, eventually_eq,
};
use sluice_proto::admin::{PORT, Status, Suspension};

pub const PROBES: &str = "sluice_failover_probes_total";
pub const RETRIES: &str = "sluice_failover_retries_total";
pub const SUSPENSIONS: &str = "sluice_failover_suspensions_total";

pub struct Scene {
    /// That of node `a`, which has the client and the near backends.
    pub agent: Arc<Proxy>,
    pub client: Pod,
    pub near: [Pod; 2],
    pub far: [Pod; 2],
    pub bed: Bed,
}

impl Scene {
    pub fn start() -> Self {
        Self::start_with(&Launch::of(Program::Sluice))
    }

    pub fn start_with(launch: &Launch) -> Self {
        let bed = Bed::start_with(launch);
        Self {
            agent: bed.proxy(&bed.a),
            client: bed.a.pod("client"),
            near: [bed.a.pod("near-1"), bed.a.bridged_pod("near-2")],
            far: bed.b.pods(["far-1", "far-2"]),
            bed,
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.near.iter().chain(&self.far)
    }

    pub fn backends(&self) -> Vec<&Host> {
        self.pods().map(|pod| &**pod).collect()
    }

    /// With failover enabled, and all four backends.
    pub fn serve(&self, service: Service) -> Served {
        let endpoints = self.pods().map(Pod::endpoint);
        let probes = self.agent.metric(PROBES);
        let served = self.bed.serve(&service.failover("enabled"), endpoints);
        // From these the agent learns whether its probes get to the other node.
        eventually("a probe of each family", || {
            self.agent.metric(PROBES) >= probes + 2.0
        });
        served
    }
}

pub fn status(agent: &Proxy) -> Status {
    serde_json::from_value(agent.get(PORT, "/v1/status").json()).expect("a status")
}

/// Waits until just these are suspended in one protocol, in both families, and the kernel knows.
#[track_caller]
pub fn wait_for_suspended(agent: &Proxy, protocol: &str, pods: &[&Host]) {
    let expected = BTreeSet::from_iter(pods.iter().flat_map(|pod| pod.ips.both()));
    let ip = |it: Suspension| (it.port.protocol == protocol).then_some(it.address.ip());
    eventually_eq(
        "the suspended addresses",
        expected,
        || -> BTreeSet<IpAddr> {
            status(agent)
                .suspensions
                .into_iter()
                .filter_map(ip)
                .collect()
        },
    );
    // The loop answers this between its turns, and so after the commit.
    agent.get(PORT, "/v1/services/default/barrier");
}

/// Makes a client take its usual second to try again, as other systems than Linux do.
///
/// Linux takes some milliseconds, and on a busy machine the agent would lose that race.
pub fn wait_after_resets(client: &Host) {
    filter(
        client,
        "input",
        "tcp flags & (rst | ack) == rst | ack tcp ackseq 0 drop",
    );
}

/// Adds a rule as a network policy would.
fn filter(host: &Host, hook: &str, rule: &str) {
    host.netns.nft(&format!(
        "add table inet cni
         add chain inet cni {hook} {{ type filter hook {hook} priority 0; }}
         add rule inet cni {hook} {rule}"
    ));
}

/// The same for the packets of one sender, in both families.
pub fn filter_from(host: &Host, hook: &str, sender: &Host, rule: &str) {
    filter(host, hook, &format!("ip saddr {} {rule}", sender.ips.v4));
    filter(host, hook, &format!("ip6 saddr {} {rule}", sender.ips.v6));
}

pub fn clear_filters(host: &Host) {
    host.netns.nft("add table inet cni; delete table inet cni");
}
