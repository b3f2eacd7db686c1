//! `top`, with exact counts from real pods.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::cluster::orders::Failure;
use sluice_integration::cluster::{App, Cluster};
use sluice_integration::json::{items, text};

use super::runner::Plugin;

pub fn top_counts_each_connection_and_names_who_is_refused(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("plugin-top"), cluster.clients.all());
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&App::new("web").replicas(2));
    let empty = space.deploy(&App::new("empty").replicas(0));
    for pod in web.wait_for_ready(2) {
        plugin.text(
            &format!("wait pod/{} --for=routed --timeout=3m", pod.name),
            0,
        );
    }
    plugin.comes_to_say("explain svc/empty", 1, &["matches no", &all_agree(cluster)]);
    let mut answered = BTreeMap::<String, usize>::new();
    for client in clients {
        for (pod, count) in client.get(web.address, "/", 25).answered {
            *answered.entry(pod).or_default() += count;
        }
        assert_eq!(client.get(empty.address, "/", 1).failed, [Failure::Refused]);
    }
    let mut connection = clients[0].connection(web.address);
    *answered.entry(connection.ask()).or_default() += 1;

    let top = plugin.json("top svc/web", 0);
    let by_pod =
        items(&top["endpoints"]).map(|it| (text(&it["pod"]).to_owned(), it["new"].clone()));
    assert_eq!(Value::from_iter(by_pod), json!(answered));
    let row = |it: &Value| {
        json!([
            it["service"],
            it["new"],
            it["open"],
            it["unanswered"],
            it["refused"]
        ])
    };
    let expected = [
        json!(["plugin-top/web", 25 * clients.len() + 1, 1, 0, {}]),
        json!(["plugin-top/empty", 0, 0, 0, {"NoEndpoint": clients.len()}]),
    ];
    assert_eq!(
        Vec::from_iter(items(&plugin.json("top", 0)["services"]).map(row)),
        expected
    );
    assert!(items(&plugin.json("top -A", 0)["services"]).any(|it| row(it) == expected[0]));

    let refused = plugin.text("top svc/empty", 0);
    for client in clients {
        let sender = match client.host_network {
            true => format!("(the node {})", client.node),
            false => format!("clients/{}", client.name),
        };
        let line = refused.lines().find(|line| line.contains(&sender));
        assert!(
            line.is_some_and(|line| line.contains("no endpoint  1 ")),
            "{sender}: {refused}"
        );
    }
    plugin.says("top --admin-port=19248", 1, "nothing listens");

    let watch = plugin.start("top svc/web --watch --interval=100ms");
    watch.wait_for(|top| top["services"][0]["open"] == 1);
    drop(connection);
    watch.wait_for(|top| top["services"][0]["open"] == 0);
    watch.signal(Signal::SIGINT);
    watch.finish(0);
}

fn all_agree(cluster: &Cluster) -> String {
    format!("agree on {0} of {0}", cluster.nodes.len())
}
