//! Segments that conntrack finds invalid, and that the kernel therefore does not translate.

use std::net::SocketAddr;

use sluice_integration::{Bed, Family, Frontend, Host, Launch, Outcome, Protocol, Service, plan};

tests![
    connections_survive_segments_out_of_the_window,
    an_asymmetric_route_keeps_its_segments_and_resets,
];

/// A client and the one backend that it reaches at a frontend.
struct Path<'a> {
    client: &'a Host,
    frontend: Frontend,
    backend: &'a Host,
}

#[derive(Clone, Copy, Debug)]
enum Sender {
    Client,
    Backend,
}

impl Path<'_> {
    /// Whether a connection ends when one side sends such a segment.
    fn breaks(&self, family: Family, sender: Sender) -> bool {
        let target = self.frontend.target(family, Protocol::Tcp);
        let mut flow = self.client.flow(target);
        let tap = match sender {
            Sender::Client => self.client.tap(flow.source),
            Sender::Backend => {
                let ip = self.backend.ips.get(family);
                self.backend.tap(SocketAddr::new(ip, plan::TARGET_PORT))
            }
        };
        let answer = flow.ask();
        assert_eq!(answer.backend(), Some(&*self.backend.name), "{target:?}");
        tap.send_out_of_window();
        // The second exchange cannot overtake a reset.
        flow.ask() != answer || flow.ask() != answer
    }
}

/// The connections that such a segment ends.
fn broken(paths: &[Path<'_>], sender: Sender) -> Vec<String> {
    let mut broken = Vec::new();
    for path in paths {
        for family in Family::BOTH {
            if path.breaks(family, sender) {
                let target = path.frontend.target(family, Protocol::Tcp);
                let (client, backend) = (&path.client.name, &path.backend.name);
                broken.push(format!("{client} to {backend} at {target:?}"));
            }
        }
    }
    broken
}

fn connections_survive_segments_out_of_the_window() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &Launch::default());
    let [client, near] = bed.a.pods(["client", "near"]);
    let [bridged_client, bridged] = ["bridged-client", "bridged"].map(|n| bed.a.bridged_pod(n));
    let far = bed.b.pod("far");
    let on_node = bed.a.host_pod("on-node", plan::TARGET_PORT);
    let to_far = bed.serve(&Service::new("far").exposed(), [far.endpoint()]);
    let local = Service::new("near").node_port().external_local();
    let to_near = bed.serve(&local, [near.endpoint()]);
    let to_bridged = bed.serve(&Service::new("bridged"), [bridged.endpoint()]);
    let to_node = bed.serve(&Service::new("on-node").node_port(), [on_node.endpoint()]);
    // A real load balancer has this address, and resets what it does not know.
    for ip in &to_far.load_balancer().protocol(Protocol::Tcp) {
        let add = format!("address add {} dev lo", ip.address.ip());
        bed.lan.gateway.netns.ip(&add);
    }

    let path = |client, frontend, backend| Path {
        client,
        frontend,
        backend,
    };
    let to_cluster_ips = [
        path(&client, to_far.cluster_ip(), &far),
        path(&client, to_near.cluster_ip(), &near),
        path(&client, to_node.cluster_ip(), &on_node),
        path(&bridged_client, to_bridged.cluster_ip(), &bridged),
        // These are masqueraded.
        path(&near, to_near.cluster_ip(), &near),
        path(&bed.a, to_far.cluster_ip(), &far),
        path(&bed.outside, to_far.cluster_ip(), &far),
    ];
    let to_external = [
        path(&bed.outside, to_near.node_port(&bed.a), &near),
        path(&bed.outside, to_node.node_port(&bed.a), &on_node),
        // These are masqueraded.
        path(&bed.outside, to_far.node_port(&bed.a), &far),
        path(&bed.outside, to_far.load_balancer(), &far),
        path(&client, to_far.load_balancer(), &far),
    ];
    for paths in [&to_cluster_ips[..], &to_external] {
        for sender in [Sender::Backend, Sender::Client] {
            assert_eq!(broken(paths, sender), [""; 0], "from the {sender:?}");
        }
    }

    // Without the rules, the same segments do end connections. No host has a cluster IP.
    agent.kill();
    let flush = "flush chain ip sluice invalid; flush chain ip6 sluice invalid";
    bed.a.netns.nft(flush);
    for (paths, sender) in [
        (&to_cluster_ips[..], Sender::Backend),
        (&to_external, Sender::Backend),
        (&to_external, Sender::Client),
    ] {
        let broken = broken(paths, sender);
        assert_eq!(broken.len(), 2 * paths.len(), "{sender:?}: {broken:#?}");
    }
}

/// The node sees one direction only, so conntrack finds all but the first segment invalid.
fn an_asymmetric_route_keeps_its_segments_and_resets() {
    let bed = Bed::start();
    let far = bed.b.pod("far");
    bed.serve(&Service::new("web"), [far.endpoint()]);
    // Requests pass node `a`, and node `b` sends answers straight to the client.
    let direct = far.ips.port(plan::TARGET_PORT).protocol(Protocol::Tcp);
    bed.outside.assert_reaches(&direct, &[&far]);

    // Now only answers pass node `a`.
    bed.outside.route(bed.b.pod_cidr, bed.b.ips);
    bed.b.route(bed.outside.ips.alone(), bed.a.ips);
    bed.outside.assert_reaches(&direct, &[&far]);
    for target in &direct.port(81) {
        assert_eq!(bed.outside.probe(target), Outcome::Reset, "{target:?}");
    }
}
