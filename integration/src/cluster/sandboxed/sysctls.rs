//! Settings that belong to the whole machine, and that a run must leave as they are.

/// Those under `/proc/sys` that a kubelet writes when it starts.
pub const KUBELET_SYSCTLS: [&str; 6] = [
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
];

/// Those that a proxy writes.
pub const PROXY_SYSCTLS: [&str; 2] = [
    "net/netfilter/nf_conntrack_buckets",
    "net/netfilter/nf_conntrack_max",
];
