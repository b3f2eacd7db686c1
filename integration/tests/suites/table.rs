//! The tables as the real `nft` sees them.

use std::collections::BTreeSet;

use expect_test::expect;
use serde_json::{Value, json};
use sluice_integration::{
    Bed, Endpoint, Family, Launch, Node, Pod, Served, Service, Slice, eventually, plan,
};

tests![
    nft_lists_the_tables_as_json,
    the_listing_loads_again_and_serves,
    endpoint_changes_touch_no_rule,
    a_deleted_service_leaves_nothing,
    a_service_is_these_elements,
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
    let other = Service::new("other").failover("enabled");
    bed.set_service(&other.annotated("sluice/balance", "hash-flow"));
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
    let plain = Service::new("plain").failover("enabled");
    // It has the rules that hash, and with one endpoint no buckets.
    let hashed = Service::new("hashed").annotated("sluice/balance", "hash-flow");
    bed.serve(&hashed, [near.endpoint()]);
    let plain = bed.serve(&plain, [near.endpoint(), far.endpoint()]);
    bed.outside.assert_reaches(&web.external(&bed.a), &[&near]);
    client.assert_refused(&web.cluster_ip().port(81));
    bed.proxy(&bed.a).terminate();

    let listing = Family::BOTH.map(|family| bed.a.table(family));
    bed.a.netns.nft("flush ruleset");
    // One at a time: in a user namespace, nft cannot enlarge its send buffer to hold both.
    for table in listing {
        bed.a.netns.nft(&table);
    }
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
                .routing(family)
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

fn a_service_is_these_elements() {
    let bed = Bed::without_proxies();
    let service = Service::new("web").spec(json!({"ports": [{"name": "tcp", "port": 80}]}));
    let service = service
        .cluster_ips(plan::SERVICES.nth(80))
        .node_port_at(30_080)
        .external_local();
    let endpoint = |node: &Node| Endpoint::at(node.pod_cidr.nth(5)).node(&node.name);
    bed.api.put_service(&service);
    bed.api
        .put_slice(&Slice::new("web", [endpoint(&bed.a), endpoint(&bed.b)]));
    // Not through the barrier, whose Service has a random address.
    let agent = bed.spawn_proxy(&bed.a, &Launch::default());
    eventually("the first commit", || {
        agent.health("/healthz").status == 200
    });

    // From JSON, because the layout of the text differs between versions of nft.
    let mut lines = BTreeSet::new();
    for family in Family::BOTH {
        for set in ["set", "map"]
            .into_iter()
            .flat_map(|kind| objects(&bed.a, family, kind))
            // No Service has a part in these.
            .filter(|set| set["name"] != "equal-bytes" && set["name"] != "lease")
        {
            for element in set["elem"].as_array().into_iter().flatten() {
                lines.insert(format!(
                    "{} {}: {}\n",
                    family.nft(),
                    render(&set["name"]),
                    render(element)
                ));
            }
        }
    }
    expect![[r#"
        ip cluster-ips: 10.96.0.1
        ip cluster-ips: 10.96.0.80
        ip external: 192.168.7.11 . tcp . 30080
        ip frontends: 10.96.0.1 . tcp . 443
        ip frontends: 10.96.0.80 . tcp . 80
        ip frontends: 192.168.7.11 . tcp . 30080
        ip local-only: 192.168.7.11 . tcp . 30080
        ip local-slots: 192.168.7.11 . tcp . 30080 . 0 -> 10.244.1.5 . 8080
        ip local-upto-1: 192.168.7.11 . tcp . 30080
        ip slots: 10.96.0.80 . tcp . 80 . 0 -> 10.244.1.5 . 8080
        ip slots: 10.96.0.80 . tcp . 80 . 1 -> 10.244.2.5 . 8080
        ip slots: 192.168.7.11 . tcp . 30080 . 0 -> 10.244.1.5 . 8080
        ip slots: 192.168.7.11 . tcp . 30080 . 1 -> 10.244.2.5 . 8080
        ip upto-2: 10.96.0.80 . tcp . 80
        ip upto-2: 192.168.7.11 . tcp . 30080
        ip6 cluster-ips: fd00:96::50
        ip6 external: fd00:7::b . tcp . 30080
        ip6 frontends: fd00:7::b . tcp . 30080
        ip6 frontends: fd00:96::50 . tcp . 80
        ip6 local-only: fd00:7::b . tcp . 30080
        ip6 local-slots: fd00:7::b . tcp . 30080 . 0 -> fd00:244::105 . 8080
        ip6 local-upto-1: fd00:7::b . tcp . 30080
        ip6 slots: fd00:7::b . tcp . 30080 . 0 -> fd00:244::105 . 8080
        ip6 slots: fd00:7::b . tcp . 30080 . 1 -> fd00:244::205 . 8080
        ip6 slots: fd00:96::50 . tcp . 80 . 0 -> fd00:244::105 . 8080
        ip6 slots: fd00:96::50 . tcp . 80 . 1 -> fd00:244::205 . 8080
        ip6 upto-2: fd00:7::b . tcp . 30080
        ip6 upto-2: fd00:96::50 . tcp . 80
    "#]]
    .assert_eq(&String::from_iter(lines));
}

fn render(value: &Value) -> String {
    let join =
        |parts: &[Value], separator| Vec::from_iter(parts.iter().map(render)).join(separator);
    match (value, &value["concat"], &value["prefix"]) {
        (Value::String(text), ..) => text.clone(),
        (Value::Array(key_and_value), ..) => join(key_and_value, " -> "),
        (_, Value::Array(fields), _) => join(fields, " . "),
        (.., prefix @ Value::Object(_)) => format!("{}/{}", render(&prefix["addr"]), prefix["len"]),
        _ => value.to_string(),
    }
}
