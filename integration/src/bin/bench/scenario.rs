//! The scenarios, and what they share.

mod affinity;
mod audit;
mod change;
mod cpu;
mod flows;
mod kernel_memory;
mod leftovers;
mod memory;
mod packets;
mod repair;
mod scale;
mod start;
mod sweep;

use std::fmt;

use clap::{Args, ValueEnum};

use crate::report::Report;
use crate::rig::Rig;
use crate::workload::Shape;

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
    /// A change beside the rules that kube-proxy left
    Leftovers,
    /// A change while 200,000 UDP flows are being cleared
    Flows,
    /// A change, and kernel memory, when 1,000 Services have affinity
    Affinity,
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
            Self::Affinity => affinity::run,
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

/// How large things are.
#[derive(Args, Clone, Copy)]
pub struct Plan {
    /// Use a twentieth of all sizes and samples. That tries the benchmark, and measures nothing
    #[arg(long)]
    pub quick: bool,
    /// Let `sweep` run kube-proxy on up to so many Services, of 10 endpoints each.
    /// Beyond the default its syncs can take minutes, and stall the kernel
    #[arg(long, value_name = "SERVICES", default_value_t = 2000)]
    kube_proxy_limit: u32,
}

impl Plan {
    fn count(self, full: u32) -> u32 {
        match self.quick {
            true => (full / 20).max(full.min(2)),
            false => full,
        }
    }

    fn shape(self, services: u32, endpoints: u32) -> Shape {
        Shape {
            services: self.count(services),
            endpoints,
            affinity: false,
        }
    }

    fn usual(self) -> Shape {
        self.shape(1000, 10)
    }

    fn large(self) -> Shape {
        self.shape(5000, 50)
    }
}

pub struct Run {
    plan: Plan,
    rig: Option<Rig>,
}

impl Run {
    pub fn new(plan: Plan) -> Self {
        Self { plan, rig: None }
    }

    /// Only one cluster exists at a time: even an idle API server would disturb.
    fn rig(&mut self, shape: Shape) -> &mut Rig {
        self.rig.take_if(|rig| rig.shape != shape);
        self.rig.get_or_insert_with(|| Rig::build(shape))
    }
}
