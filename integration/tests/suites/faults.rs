//! What must hold when things go wrong.

mod crashes;
mod http;
mod injection;
mod listing;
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
mod tampering;
mod upgrades;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    let suites = [
        crashes::tests(),
        http::tests(),
        migration::tests(),
        model::tests(),
        netlink::tests(),
        outages::tests(),
        overload::tests(),
        relayed::tests(),
        restarts::tests(),
        start::tests(),
        tampering::tests(),
        upgrades::tests(),
    ];
    suites.into_iter().flatten().collect()
}
