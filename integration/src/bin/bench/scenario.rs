//! The scenarios, and what they share.

mod affinity;
mod audit;
mod change;
mod conflicts;
mod control_plane;
mod cpu;
mod delay;
mod failover;
mod flows;
mod hashing;
mod health_checks;
mod kernel_memory;
mod leftovers;
mod memory;
mod packets;
mod pools;
mod repair;
mod scale;
mod start;
mod sweep;

use std::fmt;

use clap::ValueEnum;

use crate::report::Report;
use crate::run::Run;

/// In the order in which they run, which lets neighbours share a cluster.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// One change at 1,000 × 10, from outside and inside, and under kube-proxy
    Change,
    /// Cold start and restart at 1,000 × 10
    Start,
    /// The repair of a deleted table at 1,000 × 10
    Repair,
    /// Resident and kernel memory at 1,000 × 10
    Memory,
    /// CPU in a storm of writes, and when idle
    Cpu,
    /// First packet and throughput, against kube-proxy's
    Packets,
    /// A change in a Service that hashes, and in one beside it
    Hashing,
    /// A change beside the rules that kube-proxy left
    Leftovers,
    /// A change while 200,000 UDP flows are being cleared
    Flows,
    /// Failed connections after a crash, with a lost node and in a rollout, against kube-proxy's
    Failover,
    /// What 20 proxies cost the API server at 1,000 × 10, when they start and when it restarts
    ControlPlane,
    /// A change, and kernel memory, when 1,000 Services have affinity
    Affinity,
    /// A start and changes among 2,000 Services with affinity, against 200
    Pools,
    /// Listeners and CPU with 500 health check ports on 20 addresses, against 2
    HealthChecks,
    /// The log and CPU while 300 Services that claim one address are deleted
    Conflicts,
    /// The slowest change during a repair, a new address and a slice of 1,000 ports × 1,000
    Delay,
    /// A change at each cluster size, for the chart
    Sweep,
    /// Cold start and restart at 5,000 × 50
    StartLarge,
    /// Resident and kernel memory at 5,000 × 50
    MemoryLarge,
    /// A change while an audit of 5,000 × 50 runs
    Audit,
    /// A change and packets at 50,000 × 2, against 100 × 2
    ManyServices,
    /// A change in one Service of 5,000 endpoints, against 100 × 100
    ManyEndpoints,
}

impl Scenario {
    pub fn run(self, run: &mut Run, report: &mut Report) {
        let scenario = match self {
            Self::Change => change::run,
            Self::Start => start::usual,
            Self::Repair => repair::run,
            Self::Memory => memory::usual,
            Self::Cpu => cpu::run,
            Self::Packets => packets::run,
            Self::Leftovers => leftovers::run,
            Self::Flows => flows::run,
            Self::Failover => failover::run,
            Self::ControlPlane => control_plane::run,
            Self::Affinity => affinity::run,
            Self::Pools => pools::run,
            Self::HealthChecks => health_checks::run,
            Self::Conflicts => conflicts::run,
            Self::Hashing => hashing::run,
            Self::Delay => delay::run,
            Self::Sweep => sweep::run,
            Self::StartLarge => start::large,
            Self::MemoryLarge => memory::large,
            Self::Audit => audit::run,
            Self::ManyServices => scale::many_services,
            Self::ManyEndpoints => scale::many_endpoints,
        };
        scenario(run, report);
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
