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

/// A remark, if Sluice has nothing like this scheduler.
pub fn unknown_scheduler(scheduler: &str) -> Option<String> {
    hash_of(scheduler).is_none().then(|| {
        format!(
            "ipvs.scheduler {scheduler:?} has no effect: Sluice picks endpoints at random instead"
        )
    })
}
