//! Hashing, weights and slow start.

mod hashing;
mod settings;
mod weights;

use libtest_mimic::Trial;
use sluice_integration::traffic::{Tally, assert_in_proportion};
use sluice_integration::{Family, Flow, Frontend, Host, Pod, Protocol, Slice};

pub fn all_tests() -> Vec<Trial> {
    let suites = [hashing::tests(), settings::tests(), weights::tests()];
    suites.into_iter().flatten().collect()
}

/// A further slice of the Service `web`, named after its one pod.
fn weighted(pod: &Pod, weight: u16) -> Slice {
    let slice = Slice::new("web", [pod.endpoint()]).named(&pod.name);
    slice.annotated("sluice/weight", &weight.to_string())
}

/// For tests that use source ports again. The entry of a connection that was reset can keep its
/// endpoint for the next one, if a packet of the server has crossed the reset.
fn forget_connections(node: &Host) {
    node.netns.run("conntrack", &["--flush"], "");
}

/// Without SCTP, whose probes open no association for conntrack to keep.
fn lasting_flows(client: &Host, frontend: &Frontend) -> Vec<Flow> {
    let targets = frontend.into_iter();
    let lasting = targets.filter(|target| target.protocol != Protocol::Sctp);
    lasting.map(|target| client.flow(target)).collect()
}

/// Asserts that in each family new connections are divided in these proportions.
#[track_caller]
fn assert_shares(client: &Host, frontend: &Frontend, expected: &[(&Pod, u32)]) {
    let expected = expected.iter().map(|&(pod, share)| (&*pod.name, share));
    let expected = Vec::from_iter(expected);
    for family in Family::BOTH {
        let mut tally = Tally::default();
        for target in frontend.family(family).into_iter().cycle().take(1200) {
            tally.record(target, client.probe(target));
        }
        tally.assert_no_failures();
        assert_in_proportion(&tally.answered, &expected);
    }
}
