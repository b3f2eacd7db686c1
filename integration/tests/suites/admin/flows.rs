//! Following the connections that one source makes.

use std::net::IpAddr;

use sluice_integration::{Bed, Endpoint, Family, Node, Protocol, Service, eventually_eq, plan};
use sluice_proto::admin::{FlowLine, PORT};

use super::client::{follow_lines, sluice};

tests![
    a_follower_hears_where_each_connection_went_even_a_refused_one,
    followers_are_limited_and_need_conntracks_events,
];

fn path(source: IpAddr) -> String {
    format!("/v1/flows?source={source}&follow=true")
}

fn follow(node: &Node, source: IpAddr) -> impl Iterator<Item = FlowLine> + use<> {
    let mut lines = follow_lines(node, &path(source));
    assert!(matches!(lines.next(), Some(FlowLine::Listening { .. })));
    lines
}

fn a_follower_hears_where_each_connection_went_even_a_refused_one() {
    let bed = Bed::start_with(&sluice());
    let [client, other, pod] = bed.a.pods(["client", "other", "pod"]);
    let web = bed.serve(&Service::new("web"), [pod.endpoint()]);
    // Nothing listens on the node itself.
    let dead = bed.serve(&Service::new("dead"), [Endpoint::at(bed.b.ips)]);
    for family in Family::BOTH {
        let mut flows = follow(&bed.a, client.ips.get(family)).filter_map(|line| match line {
            FlowLine::Flow { flow, .. } => Some((flow.source, flow.destination, flow.endpoint)),
            _ => None,
        });
        for (service, ips, refused) in [(&web, pod.ips, false), (&dead, bed.b.ips, true)] {
            let target = service.cluster_ip().target(family, Protocol::Tcp);
            other.probe(target);
            let mut flow = client.flow(target);
            assert_eq!(flow.ask().is_refusal(), refused);
            let endpoint = (ips.get(family), plan::TARGET_PORT).into();
            assert_eq!(flows.next(), Some((flow.source, target.address, endpoint)));
        }
    }
}

fn followers_are_limited_and_need_conntracks_events() {
    const FOLLOWERS: usize = 16;
    let bed = Bed::without_proxies();
    let (agent, source) = (
        bed.start_proxy(&bed.a, &sluice()),
        plan::SPARE.nth(1).get(Family::V4),
    );
    let refusal = || {
        let response = agent.get(PORT, &path(source));
        (
            response.status,
            response.body.contains("nf_conntrack_events"),
        )
    };
    let mut crowd = Vec::from_iter((0..FOLLOWERS).map(|_| follow(&bed.a, source)));
    assert_eq!(refusal(), (429, false));
    assert!(matches!(crowd[0].next(), Some(FlowLine::Listening { .. })));

    let off = || std::fs::write("/proc/sys/net/netfilter/nf_conntrack_events", "0");
    bed.a.netns.enter(off).expect("the namespace's own setting");
    crowd.pop();
    eventually_eq("a free place, and the reason", (500, true), refusal);
}
