//! What must hold when things go wrong.

mod crashes;
mod credentials;
mod hand_over;
mod http;
mod injection;
mod lease;
mod leftovers;
mod listing;
mod lock;
mod migration;
mod model;
mod netlink;
mod outages;
mod overload;
mod relay;
mod relayed;
mod restarts;
mod scene;
mod start;
mod stderr;
mod streaming;
mod tampering;
mod upgrades;

use sluice_integration::sandbox;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    let needs_users = |test: libtest_mimic::Trial| test.with_ignored_flag(sandbox::is_rootless());
    let suites = [
        // First, because one of them takes a minute.
        lease::tests(),
        crashes::tests(),
        credentials::tests(),
        hand_over::tests(),
        http::tests(),
        leftovers::tests(),
        lock::tests().into_iter().map(needs_users).collect(),
        migration::tests(),
        model::tests(),
        netlink::tests(),
        outages::tests(),
        overload::tests(),
        relayed::tests(),
        restarts::tests(),
        start::tests(),
        stderr::tests(),
        streaming::tests(),
        tampering::tests(),
        upgrades::tests(),
    ];
    suites.into_iter().flatten().collect()
}
