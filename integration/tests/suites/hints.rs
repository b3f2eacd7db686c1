//! Topology hints.

use serde_json::json;
use sluice_integration::{Bed, Service, Slice};

tests![
    zone_hints_apply_only_when_complete_and_for_this_zone,
    node_hints_come_before_zone_hints,
    the_zone_label_is_followed_live,
    the_fallback_and_the_local_pool_ignore_hints,
];

fn zone_hints_apply_only_when_complete_and_for_this_zone() {
    let bed = Bed::start();
    let [client, one, two, three] = bed.a.pods(["client", "one", "two", "three"]);
    let hinted = [
        one.endpoint().for_zone(&bed.a.zone),
        two.endpoint().for_zone(&bed.b.zone),
    ];
    let web = bed.serve(&Service::new("web").exposed(), hinted);
    client.assert_reaches(&web.cluster_ip().and(&web.external(&bed.a)), &[&one]);
    bed.b.assert_reaches(&web.cluster_ip(), &[&two]);

    // An endpoint without hints switches them off, from whichever slice, but only if it is ready.
    bed.set_slice(&Slice::new("web", [three.endpoint().unready()]).named("second"));
    client.assert_reaches(&web.cluster_ip(), &[&one]);
    bed.set_slice(&Slice::new("web", [three.endpoint()]).named("second"));
    client.assert_reaches(&web.cluster_ip(), &[&one, &two, &three]);
    bed.set_slice(&Slice::new("web", [three.endpoint().for_zone(&bed.a.zone)]).named("second"));
    client.assert_reaches(&web.cluster_ip(), &[&one, &three]);

    bed.set_endpoints(&web, [one.endpoint().for_zone("zone-c")]);
    bed.b.assert_reaches(&web.cluster_ip(), &[&one, &three]);
}

fn node_hints_come_before_zone_hints() {
    let bed = Bed::start();
    let [client, mine, zonal, other] = bed.a.pods(["client", "mine", "zonal", "other"]);
    let for_zones = [
        mine.endpoint().for_zone(&bed.a.zone),
        zonal.endpoint().for_zone(&bed.a.zone),
        other.endpoint().for_zone(&bed.b.zone),
    ];
    let for_nodes = |nodes: [Option<&str>; 3]| {
        for_zones
            .clone()
            .into_iter()
            .zip(nodes)
            .map(|(endpoint, node)| match node {
                Some(node) => endpoint.for_node(node),
                None => endpoint,
            })
            .collect::<Vec<_>>()
    };
    let (here, elsewhere) = (Some(bed.a.name.as_str()), Some("node-c"));
    let web = bed.serve(
        &Service::new("web"),
        for_nodes([here, elsewhere, elsewhere]),
    );
    client.assert_reaches(&web.cluster_ip(), &[&mine]);

    for nodes in [[elsewhere; 3], [here, elsewhere, None]] {
        bed.set_endpoints(&web, for_nodes(nodes));
        client.assert_reaches(&web.cluster_ip(), &[&mine, &zonal]);
    }
}

fn the_zone_label_is_followed_live() {
    let bed = Bed::start();
    let [client, one, two] = bed.a.pods(["client", "one", "two"]);
    let hinted = [
        one.endpoint().for_zone(&bed.a.zone),
        two.endpoint().for_zone("zone-c"),
    ];
    let web = bed.serve(&Service::new("web"), hinted);
    let label =
        |zone: Option<&str>| json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}});

    bed.patch_node(&bed.a, &label(Some("zone-c")));
    client.assert_reaches(&web.cluster_ip(), &[&two]);

    bed.patch_node(&bed.a, &label(None));
    client.assert_reaches(&web.cluster_ip(), &[&one, &two]);
}

fn the_fallback_and_the_local_pool_ignore_hints() {
    let bed = Bed::start();
    let [client, one, two] = bed.a.pods(["client", "one", "two"]);
    let hinted = [
        one.endpoint().for_zone(&bed.a.zone),
        two.endpoint().for_zone(&bed.b.zone),
    ];
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        hinted.clone(),
    );
    bed.outside
        .assert_reaches(&web.load_balancer(), &[&one, &two]);
    client.assert_reaches(&web.load_balancer(), &[&one]);

    bed.set_endpoints(&web, hinted.map(|endpoint| endpoint.draining()));
    client.assert_reaches(&web.cluster_ip(), &[&one, &two]);
}
