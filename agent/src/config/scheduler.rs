//! What becomes of IPVS mode's schedulers.

use sluice_engine::routing::Hash;

/// `None` is at random.
pub fn hash_of(scheduler: &str) -> Option<Hash> {
    match scheduler {
        "sh" => Some(Hash::Client),
        // kube-proxy tells `mh` to include the port.
        "mh" => Some(Hash::Flow),
        _ => None,
    }
}

pub fn unknown_scheduler(scheduler: &str) -> String {
    format!("ipvs.scheduler {scheduler:?} has no effect: Sluice picks endpoints at random instead")
}
