//! The annotations that Sluice reads.

pub const FAILOVER: &str = "sluice/failover";
pub const BALANCE: &str = "sluice/balance";
pub const BUCKETS: &str = "sluice/buckets";
pub const SLOW_START: &str = "sluice/slow-start";
pub const CILIUM_ALGORITHM: &str = "service.cilium.io/lb-algorithm";
pub const KUBE_ROUTER_SCHEDULER: &str = "kube-router.io/service.scheduler";
pub const KUBE_ROUTER_FLAGS: &str = "kube-router.io/service.schedflags";

/// All of the above.
pub const OF_SERVICES: [&str; 7] = [
    FAILOVER,
    BALANCE,
    BUCKETS,
    SLOW_START,
    CILIUM_ALGORITHM,
    KUBE_ROUTER_SCHEDULER,
    KUBE_ROUTER_FLAGS,
];

/// On an EndpointSlice. The first that has a good value counts.
pub const WEIGHTS: [&str; 2] = ["sluice/weight", "service.cilium.io/weight"];
