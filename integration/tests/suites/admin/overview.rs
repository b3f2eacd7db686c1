//! The answers about a whole node: its Services, its table and its settings.

use serde_json::Value;
use sluice_integration::{Bed, Service, plan};
use sluice_proto::admin as api;

use super::client::{get, sluice};

tests![
    summaries_change_with_ready_endpoints_and_name_conflicts,
    the_table_has_slots_and_no_clients_and_the_settings_no_secret,
];

fn summaries_change_with_ready_endpoints_and_name_conflicts() {
    let bed = Bed::start_with(&sluice());
    let [one, two] = bed.a.pods(["one", "two"]);
    let summary = |node, name: &str| {
        let path = format!("/v1/services?service=default/{name}");
        let mut answer: api::Summaries = get(&bed.proxy(node), &path);
        assert_eq!(answer.services.len(), 1);
        answer.services.remove(0)
    };
    let shared = |name| Service::new(name).external_ips(plan::PUBLIC.nth(1));
    let web = bed.serve(&shared("first").internal_local(), [one.endpoint()]);
    let before = summary(&bed.a, "first");
    assert!(before.applied && before.conflicts.is_empty());
    assert_eq!(summary(&bed.b, "first"), before);

    bed.set_endpoints(&web, [one.endpoint(), two.endpoint().unready()]);
    assert_eq!(summary(&bed.a, "first"), before);
    bed.set_endpoints(&web, [one.endpoint(), two.endpoint()]);
    assert_ne!(summary(&bed.a, "first").digest, before.digest);

    bed.serve(&shared("second"), []);
    assert_eq!(
        summary(&bed.a, "second").conflicts[0].winner,
        "default/first"
    );
    let elsewhere: api::Summaries = get(&bed.proxy(&bed.a), "/v1/services?namespace=other");
    assert_eq!(elsewhere.services, []);
}

fn the_table_has_slots_and_no_clients_and_the_settings_no_secret() {
    let bed = Bed::start_with(&sluice().flag("--failover=observe"));
    let agent = bed.proxy(&bed.a);
    let [client, pod] = bed.a.pods(["client", "pod"]);
    let ips = plan::SERVICES.nth(80);
    let web = bed.serve(
        &Service::new("web").cluster_ips(ips).affinity(600),
        [pod.endpoint()],
    );
    client.assert_reaches(&web.cluster_ip(), &[&pod]);
    client.assert_refused(&web.cluster_ip().port(81));

    let table = get::<api::Table>(&agent, "/v1/table").lines.join("\n");
    for (frontend, endpoint) in ips.both().into_iter().zip(pod.ips.both()) {
        let slot = format!("slots {{ {frontend} . tcp . 80 . 0 : {endpoint} . 8080 }}");
        assert!(table.contains(&slot), "{slot} is not in {table}");
    }
    assert!(
        table.contains("[lookup @frontends][immediate ahead]"),
        "{table}"
    );
    for ip in client.ips.both() {
        assert!(!table.contains(&format!(" {ip} ")), "{table}");
    }

    let settings: Value = get(&agent, "/v1/settings");
    assert_eq!(settings["flags"]["failover"], "observe");
    assert_eq!(settings["config"]["mode"], "nftables");
    let token = sluice_integration::bed::User::Proxy.token();
    assert!(!settings.to_string().contains(&token));
}
