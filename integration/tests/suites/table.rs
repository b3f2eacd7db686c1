//! The tables as the real `nft` sees them.

use std::collections::BTreeSet;

use serde_json::Value;
use sluice_integration::{Bed, Family, Node, Pod, Served, Service, plan};

tests![
    nft_lists_the_tables_as_json,
    the_listing_loads_again_and_serves,
    endpoint_changes_touch_no_rule,
    a_deleted_service_leaves_nothing,
];

/// A Service that uses every kind of set and chain.
fn serve_everything(bed: &Bed, backends: &[&Pod]) -> Served {
    let service = Service::new("web")
        .cluster_ips(plan::SERVICES.nth(80))
        .exposed()
        .external_local()
        .affinity(600)
        .source_ranges(plan::LAN.cidrs());
    bed.serve(&service, backends.iter().map(|pod| pod.endpoint()))
}

/// The table's objects of one kind, such as `rule` or `set`.
fn objects(node: &Node, family: Family, kind: &str) -> Vec<Value> {
    let listing = node.netns.run(
        "nft",
        &["--json", "list", "table", family.nft(), "sluice"],
        "",
    );
    let listing: Value = serde_json::from_str(&listing).expect("JSON from nft");
    let objects = listing["nftables"].as_array().expect("a list of objects");
    objects
        .iter()
        .filter_map(|object| object.get(kind).cloned())
        .collect()
}

fn nft_lists_the_tables_as_json() {
    let bed = Bed::start();
    let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
    let web = serve_everything(&bed, &[&near, &far]);
    for family in Family::BOTH {
        let sets = objects(&bed.a, family, "set");
        let frontends = sets
            .iter()
            .find(|set| set["name"] == "frontends")
            .expect("the set");
        let elements = frontends["elem"].as_array().expect("elements");
        let listed: BTreeSet<_> = elements
            .iter()
            .map(|element| element["concat"].to_string())
            .collect();
        for target in &web.cluster_ip().and(&web.external(&bed.a)).family(family) {
            let (ip, port) = (target.address.ip(), target.address.port());
            let element = format!(r#"["{ip}","{}",{port}]"#, target.protocol).to_lowercase();
            assert!(listed.contains(&element), "{element} is not in {listed:?}");
        }
    }
}

fn the_listing_loads_again_and_serves() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let web = serve_everything(&bed, &[&near, &far]);
    let plain = bed.serve(&Service::new("plain"), [near.endpoint(), far.endpoint()]);
    bed.outside.assert_reaches(&web.external(&bed.a), &[&near]);
    bed.proxy(&bed.a).terminate();

    let listing = Family::BOTH.map(|family| bed.a.table(family)).concat();
    bed.a.netns.nft("flush ruleset");
    bed.a.netns.nft(&listing);
    client.assert_reaches(&plain.cluster_ip(), &[&near, &far]);
    client.assert_dropped(&web.load_balancer());
    bed.outside.assert_reaches(&web.external(&bed.a), &[&near]);
    bed.outside
        .assert_seen_as(&web.external(&bed.a), bed.outside.ips);
}

fn endpoint_changes_touch_no_rule() {
    let bed = Bed::start();
    let [one, two, three] = bed.a.pods(["one", "two", "three"]);
    // Rules are listed with their handles, so one that was written again would differ.
    let rules = || Family::BOTH.map(|family| objects(&bed.a, family, "rule"));
    let before = rules();
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [one.endpoint()],
    );
    bed.set_endpoints(&web, [one.endpoint(), two.endpoint(), three.endpoint()]);
    bed.outside
        .assert_reaches(&web.load_balancer(), &[&one, &two, &three]);
    assert!(before.iter().all(|rules| !rules.is_empty()));
    assert_eq!(rules(), before);
}

fn a_deleted_service_leaves_nothing() {
    let bed = Bed::start();
    let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
    // The barrier's own Service changes its port, and nothing else.
    let shape = || {
        Family::BOTH.map(|family| {
            bed.a
                .table(family)
                .replace(|c: char| c.is_ascii_digit(), "")
                .len()
        })
    };
    let before = shape();
    let web = serve_everything(&bed, &[&near, &far]);
    bed.outside.assert_reaches(&web.load_balancer(), &[&near]);
    assert_ne!(shape(), before);

    bed.api.delete(&web.path());
    bed.sync();
    assert_eq!(shape(), before, "{}", bed.a.table(Family::V4));
}
