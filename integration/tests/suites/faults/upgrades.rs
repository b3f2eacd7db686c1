//! Tables that earlier releases wrote, as `nft` listed them.

use sluice_integration::{Bed, Family, Service, Slice, Steady, plan};

use super::scene::sluice;
use crate::affinity::pins;

tests![the_table_of_0_1_0_is_taken_over_with_its_pins];

/// It has no lease. It has the Services, pods and clients of the test.
const RELEASE: &str = include_str!("upgrades/0.1.0.nft");

fn the_table_of_0_1_0_is_taken_over_with_its_pins() {
    let bed = Bed::without_proxies();
    let ([client, first, second], far) =
        (bed.a.pods(["client", "first", "second"]), bed.b.pod("far"));
    let services = [
        (80, Service::new("web")),
        (81, Service::new("sticky").affinity(3600)),
    ];
    let [web, sticky] = services.map(|(n, service)| {
        let served = bed
            .api
            .put_service(&service.cluster_ips(plan::SERVICES.nth(n)));
        let endpoints = [&first, &second, &far].map(|pod| pod.endpoint());
        bed.api.put_slice(&Slice::new(served.name(), endpoints));
        served.cluster_ip()
    });
    let crowd = (150..158).map(|n| bed.outside.add_addresses("eth0", plan::LAN.nth(n)));
    let crowd = Vec::from_iter(crowd);
    bed.a.netns.nft(RELEASE);
    let (pinned, steady) = (pins(&crowd, &sticky), Steady::start(&client, &web));
    steady.wait_for_more(30);

    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&["in step with the cluster"]);
    for family in Family::BOTH {
        let table = bed.a.table(family);
        assert!(
            table.contains("@lease") && !table.contains("hairpins"),
            "{table}"
        );
    }
    first.assert_reaches(&web, &[&first, &second, &far]);
    assert_eq!(pins(&crowd, &sticky), pinned);
    client.assert_reaches(&web, &[&first, &second, &far]);
    steady.wait_for_more(30);
    steady.stop().assert_no_failures();
}
