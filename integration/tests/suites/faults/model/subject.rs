//! A node in the model test: its agent, its traffic, and what has been done to it.

use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal;
use sluice_integration::traffic::Tally;
use sluice_integration::{
    Bed, Family, Frontend, Load, Node, Pod, Protocol, Proxy, Steady, wait_within,
};

use super::reference::{self, Cluster};
use crate::failover::wait_for_suspended;
use crate::faults::listing::Listing;
use crate::faults::relay::{Fault, Relay};
use crate::faults::scene::{REPAIR, sluice};

const IN_STEP: &str = "in step with the cluster";

/// Several times the agent's longest pause between attempts.
const RECOVERY: Duration = Duration::from_secs(60);

/// Each works whatever state the table is in. `TABLE` stands for its family and name.
const DAMAGE: [&str; 5] = [
    "flush ruleset",
    "add table TABLE; delete table TABLE",
    "add table TABLE; flush table TABLE",
    "add table TABLE; add chain TABLE pick; flush chain TABLE pick",
    "add table TABLE; add set TABLE frontends { type ADDRESS . inet_proto . inet_service; }
     flush set TABLE frontends",
];

/// The same, but these must cost no connection.
const MISCHIEF: [&str; 4] = [
    "add table TABLE; add chain TABLE guest",
    "add table TABLE; add chain TABLE pick; insert rule TABLE pick counter",
    "add table TABLE; add set TABLE guests { type inet_service; elements = { 1 }; }",
    "add table TABLE; add set TABLE cluster-ips { type ADDRESS; }; flush set TABLE cluster-ips",
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Connections {
    pub total: usize,
    pub failed: usize,
    /// Those that failed between damage to the table and its repair.
    pub excused: usize,
}

/// What has been done to the tables since they were last right.
struct Damage {
    latest: Instant,
    families: Vec<Family>,
}

pub struct Subject<'a> {
    steady: Steady,
    client: Pod,
    pub agent: Proxy,
    bed: &'a Bed,
    pub node: &'a Node,
    relay: Relay,
    /// The table's own chains and sets, as a fresh agent wrote them.
    fixed: Listing,
    outage: bool,
    /// Whether the agent was killed or cut off since the tables were last right.
    hindered: bool,
    damage: Option<Damage>,
    pub connections: Connections,
    pub failures: Vec<Tally>,
}

impl<'a> Subject<'a> {
    /// The cluster must have no Service with affinity yet.
    pub fn start(bed: &'a Bed, node: &'a Node, anchor: &Frontend) -> Self {
        let (relay, client) = (Relay::start(&bed.api, node), node.pod("client"));
        let agent = Proxy::spawn(&bed.control, node, &relay.launch(sluice()));
        agent.wait_for_line(&[IN_STEP]);
        Self {
            steady: Steady::start(&client, anchor),
            client,
            fixed: Listing::read(node),
            outage: false,
            hindered: false,
            damage: None,
            connections: Connections::default(),
            failures: Vec::new(),
            agent,
            bed,
            node,
            relay,
        }
    }

    fn is_running(&self) -> bool {
        !self.agent.was_ended()
    }

    /// Ends the agent, which may still be starting.
    pub fn kill(&mut self, rng: &mut Rng) -> String {
        let signal = if rng.bool() {
            Signal::SIGKILL
        } else {
            Signal::SIGTERM
        };
        self.revive();
        self.hindered = true;
        self.agent.signal(signal);
        self.agent.wait();
        format!("{signal} on {}", self.node.name)
    }

    pub fn revive(&mut self) {
        if !self.is_running() {
            self.agent = Proxy::spawn(&self.bed.control, self.node, &self.relay.launch(sluice()));
        }
    }

    pub fn cut_off(&mut self, rng: &mut Rng) -> String {
        let faults = [
            Fault::Down,
            Fault::Throttling,
            Fault::Stalling,
            Fault::CuttingLists,
            Fault::LosingPages,
        ];
        let fault = faults[rng.usize(..faults.len())];
        self.relay.set(fault);
        self.outage = true;
        self.hindered = true;
        format!("{fault:?} for {}", self.node.name)
    }

    pub fn reconnect(&mut self) {
        self.relay.set(Fault::None);
        self.outage = false;
    }

    pub fn tamper(&mut self, rng: &mut Rng) -> String {
        let is_damage = rng.bool();
        let scripts: &[&str] = if is_damage { &DAMAGE } else { &MISCHIEF };
        let script = scripts[rng.usize(..scripts.len())];
        let (family, address) = if rng.bool() {
            (Family::V4, "ipv4_addr")
        } else {
            (Family::V6, "ipv6_addr")
        };
        if is_damage {
            let only_one = script.contains("TABLE");
            self.expect_failures(if only_one {
                vec![family]
            } else {
                Family::BOTH.into()
            });
        }
        let table = format!("{} sluice", family.nft());
        let script = script.replace("TABLE", &table).replace("ADDRESS", address);
        self.node.netns.nft(&script);
        format!("`{script}` on {}", self.node.name)
    }

    fn expect_failures(&mut self, mut families: Vec<Family>) {
        self.count_connections();
        if let Some(earlier) = self.damage.take() {
            families.extend(earlier.families);
        }
        self.damage = Some(Damage {
            latest: Instant::now(),
            families,
        });
    }

    /// Sends to a Service until its dead endpoint is suspended, with or without the API server.
    pub fn expect_suspension(&self, dead: &Pod, frontend: &Frontend) {
        if self.damage.is_some() {
            return;
        }
        let _load = Load::start(&[(&self.client, frontend.protocol(Protocol::Tcp))]);
        wait_for_suspended(&self.agent, "TCP", &[dead]);
    }

    pub fn can_repair(&self) -> bool {
        self.damage.is_some() && self.is_running() && !self.outage
    }

    /// Stops excusing failures as soon as the agent is in a position to repair.
    pub fn expect_repair(&mut self, cluster: &Cluster) {
        if self.can_repair() {
            self.assert_right(cluster);
        }
    }

    /// Waits until the tables match the reference.
    pub fn assert_right(&mut self, cluster: &Cluster) {
        let expected = cluster.tables(self.node, &self.fixed);
        let what = format!("the tables of {} to match the model", self.node.name);
        wait_within(RECOVERY, &what, || {
            self.agent.assert_running();
            reference::outline(Listing::read(self.node)).matches(&expected)
        });
        self.count_connections();
        self.damage = None;
        // The tables can be right while a new agent still waits for its lists.
        self.hindered = !self.agent.log().contains(IN_STEP);
    }

    /// Failures are excused only in a damaged family, and only for [`REPAIR`]. An agent that
    /// was hindered has [`RECOVERY`] from the hindrance's end, which `assert_right` enforces.
    fn count_connections(&mut self) {
        // The connection that is under way belongs to the time before.
        self.steady.wait_for_more(1);
        let mut tally = self.steady.take();
        self.connections.total += tally.total();
        if let Some(damage) = &self.damage {
            if !self.hindered {
                tally.assert_recovered_within(REPAIR, damage.latest);
            }
            let failures = tally.failures();
            let is_damaged = |family| damage.families.contains(&family);
            tally
                .failed
                .retain(|(target, _), _| !is_damaged(target.family()));
            self.connections.excused += failures - tally.failures();
        }
        if tally.failures() > 0 {
            self.connections.failed += tally.failures();
            self.failures.push(tally);
        }
    }
}
