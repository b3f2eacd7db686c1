//! What the scenarios of one run share.

use clap::Args;

use crate::rig::Rig;
use crate::workload::Shape;

/// How large things are.
#[derive(Args, Clone, Copy)]
pub struct Plan {
    /// Use a twentieth of all sizes and samples. That tries the benchmark, and measures nothing
    #[arg(long)]
    pub quick: bool,
    /// Let `sweep` run kube-proxy on up to so many Services, of 10 endpoints each.
    /// Beyond the default its syncs can take minutes, and stall the kernel
    #[arg(long, value_name = "SERVICES", default_value_t = 2000)]
    pub kube_proxy_limit: u32,
}

impl Plan {
    pub fn count(self, full: u32) -> u32 {
        match self.quick {
            true => (full / 20).max(full.min(2)),
            false => full,
        }
    }

    pub fn shape(self, services: u32, endpoints: u32) -> Shape {
        Shape {
            services: self.count(services),
            endpoints,
            affinity: false,
        }
    }

    pub fn usual(self) -> Shape {
        self.shape(1000, 10)
    }

    pub fn large(self) -> Shape {
        self.shape(5000, 50)
    }
}

pub struct Run {
    pub plan: Plan,
    rig: Option<Rig>,
}

impl Run {
    pub fn new(plan: Plan) -> Self {
        Self { plan, rig: None }
    }

    pub fn drop_rig(&mut self) {
        self.rig = None;
    }

    /// Only one cluster exists at a time: even an idle API server would disturb.
    pub fn rig(&mut self, shape: Shape) -> &mut Rig {
        self.rig.take_if(|rig| rig.shape != shape);
        self.rig.get_or_insert_with(|| Rig::build(shape))
    }
}
