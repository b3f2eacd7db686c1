//! Stale UDP flows and unanswered attempts are cleared, and no others.

use std::thread;
use std::time::Duration;

use serde_json::json;
use sluice_integration::network::ruleset::{DROP, NfChainPolicy, NfFamily, NfHook, Table, l4proto};
use sluice_integration::{
    Bed, Endpoint, Family, Flow, Frontend, Host, Launch, Node, Outcome, Protocol, Service, Slice,
    eventually_eq, plan, wait_for,
};

tests![
    flows_move_when_their_pod_is_replaced,
    flows_move_when_only_the_target_port_changes,
    flows_to_a_terminating_pod_last_while_it_serves,
    flows_from_before_the_service_are_cleared,
    flows_are_cleared_when_the_last_endpoint_goes,
    flows_are_cleared_when_their_frontend_or_service_goes,
    stale_flows_are_cleared_at_the_start,
    healthy_flows_and_other_programs_flows_stay,
    the_settings_are_applied,
    unanswered_attempts_meet_a_new_frontend,
    unanswered_attempts_meet_tighter_source_ranges,
    a_repeated_syn_reaches_the_successor_of_a_silent_endpoint,
    unanswered_attempts_last_as_long_as_their_endpoint_serves,
    unanswered_attempts_leave_with_their_frontend,
    unanswered_attempts_to_an_endpoint_that_left_meanwhile_are_cleared_at_the_start,
];

/// UDP flows from one client, which keep their ports as a DNS cache does.
struct Flows(Vec<Flow>);

impl Flows {
    #[track_caller]
    fn open(client: &Host, frontend: &Frontend, backend: &Host) -> Self {
        let targets = frontend.protocol(Protocol::Udp).into_iter();
        let mut flows = Self(targets.map(|target| client.flow(target)).collect());
        flows.assert_answered_by(backend);
        flows
    }

    #[track_caller]
    fn assert_answered_by(&mut self, backend: &Host) {
        for flow in &mut self.0 {
            let outcome = flow.ask();
            assert_eq!(
                outcome.backend(),
                Some(&*backend.name),
                "{:?}: {outcome:?}",
                flow.target
            );
        }
    }

    /// Asking keeps an entry alive, so only its deletion can end this wait.
    #[track_caller]
    fn wait_until(&mut self, wanted: impl Fn(&Outcome) -> bool) {
        for flow in &mut self.0 {
            wait_for(&format!("the flow to {:?} to change", flow.target), || {
                let outcome = flow.ask_within(Duration::from_millis(200));
                if wanted(&outcome) {
                    Ok(())
                } else {
                    Err(outcome)
                }
            });
        }
    }

    #[track_caller]
    fn wait_until_answered_by(&mut self, backend: &Host) {
        self.wait_until(|outcome| outcome.backend() == Some(&backend.name));
    }
}

/// The conntrack id of each flow. An entry that was deleted and made again has another.
fn ids(node: &Node, flows: &[Flow]) -> Vec<String> {
    let id = |flow: &Flow| {
        let (protocol, source) = (flow.target.protocol.to_string().to_lowercase(), flow.source);
        let filter = format!(
            "-o id -p {protocol} --orig-src {} --sport {}",
            source.ip(),
            source.port()
        );
        let entries = node.conntrack(flow.target.family(), &filter);
        let id = entries.first().and_then(|entry| entry.rsplit_once("id="));
        id.unwrap_or_else(|| panic!("no entry for {:?}", flow.target))
            .1
            .to_owned()
    };
    flows.iter().map(id).collect()
}

fn flows_move_when_their_pod_is_replaced() {
    let bed = Bed::start();
    let ([client, old], new) = (bed.a.pods(["client", "old"]), bed.b.pod("new"));
    let dns = bed.serve(&Service::new("dns").port(53).exposed(), [old.endpoint()]);
    let frontends = dns.cluster_ip().and(&dns.external(&bed.a));
    let mut flows =
        [&*client, &bed.a, &bed.outside].map(|from| Flows::open(from, &frontends, &old));

    bed.set_endpoints(&dns, [new.endpoint()]);
    flows
        .iter_mut()
        .for_each(|flows| flows.wait_until_answered_by(&new));
}

fn flows_move_when_only_the_target_port_changes() {
    let bed = Bed::start();
    let (old, new) = (bed.b.host_pod("old", 9000), bed.b.host_pod("new", 9001));
    let dns = bed.serve(&Service::new("dns"), [old.endpoint()]);
    let mut flows = Flows::open(&bed.outside, &dns.cluster_ip(), &old);

    bed.set_endpoints(&dns, [new.endpoint()]);
    flows.wait_until_answered_by(&new);
}

fn flows_to_a_terminating_pod_last_while_it_serves() {
    let bed = Bed::start();
    let [client, gone, old, new] = bed.a.pods(["client", "gone", "old", "new"]);
    let dns = bed.serve(&Service::new("dns"), [gone.endpoint()]);
    let mut stale = Flows::open(&client, &dns.cluster_ip(), &gone);
    bed.set_endpoints(&dns, [gone.endpoint().draining(), old.endpoint()]);
    let mut flows = Flows::open(&client, &dns.cluster_ip(), &old);

    // The stale flows show when the clean-up has run.
    bed.set_endpoints(&dns, [old.endpoint().draining(), new.endpoint()]);
    stale.wait_until_answered_by(&new);
    flows.assert_answered_by(&old);

    bed.set_endpoints(&dns, [old.endpoint().stopped(), new.endpoint()]);
    flows.wait_until_answered_by(&new);
}

fn flows_from_before_the_service_are_cleared() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let public = plan::PUBLIC.nth(1);
    let mut flows = {
        let earlier = bed.lan.gateway.add_addresses("lo", public);
        let _server = earlier.listen(80);
        Flows::open(&client, &public.port(80), &earlier)
    };

    bed.serve(
        &Service::new("dns").external_ips(public),
        [backend.endpoint()],
    );
    flows.wait_until_answered_by(&backend);
}

fn flows_are_cleared_when_the_last_endpoint_goes() {
    let bed = Bed::start();
    let [old, new] = bed.a.pods(["old", "new"]);
    let dns = bed.serve(&Service::new("dns").exposed(), [old.endpoint()]);
    let mut flows = Flows::open(
        &bed.outside,
        &dns.cluster_ip().and(&dns.external(&bed.a)),
        &old,
    );

    bed.set_endpoints(&dns, []);
    flows.wait_until(Outcome::is_refusal);

    bed.set_endpoints(&dns, [new.endpoint()]);
    flows.assert_answered_by(&new);
}

fn flows_are_cleared_when_their_frontend_or_service_goes() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let dns = bed.serve(
        &Service::new("dns")
            .external_ips(plan::PUBLIC.nth(1))
            .node_port(),
        [backend.endpoint()],
    );
    let mut internal = Flows::open(&client, &dns.cluster_ip(), &backend);
    Flows::open(
        &client,
        &dns.external_ip().and(&dns.node_port(&bed.a)),
        &backend,
    );
    let wait_for_entries = |count| {
        for family in Family::BOTH {
            let filter = format!("-p udp --reply-src {}", backend.ips.get(family));
            eventually_eq("flows to the pod", count, || {
                bed.a.conntrack(family, &filter).len()
            });
        }
    };
    wait_for_entries(3);

    bed.set_service(&Service::new("dns"));
    wait_for_entries(1);
    internal.assert_answered_by(&backend);

    bed.api.delete(&dns.path());
    wait_for_entries(0);
}

fn stale_flows_are_cleared_at_the_start() {
    let bed = Bed::start();
    let [client, old, new] = bed.a.pods(["client", "old", "new"]);
    let dns = bed.serve(&Service::new("dns").exposed(), [old.endpoint()]);
    let mut flows = Flows::open(&client, &dns.cluster_ip().and(&dns.external(&bed.a)), &old);

    bed.proxy(&bed.a).terminate();
    bed.api.put_slice(&Slice::new("dns", [new.endpoint()]));
    flows.assert_answered_by(&old);

    bed.start_proxy(&bed.a, &Launch::default());
    flows.wait_until_answered_by(&new);
}

fn healthy_flows_and_other_programs_flows_stay() {
    let bed = Bed::start();
    // No entry may go by itself. That of half an SCTP handshake would, after three seconds.
    for timeout in [
        "sctp_timeout_closed",
        "sctp_timeout_cookie_wait",
        "udp_timeout",
    ] {
        bed.a
            .netns
            .set_sysctl(&format!("netfilter/nf_conntrack_{timeout}"), "600");
    }
    let [client, leaving, staying] = bed.a.pods(["client", "leaving", "staying"]);
    let dns = bed.serve(&Service::new("dns").node_port(), [leaving.endpoint()]);
    let other = bed.serve(&Service::new("other"), [leaving.endpoint()]);
    let _upstream = bed.lan.gateway.listen(dns.node_port_number());
    let mut stale = Flows::open(&client, &dns.cluster_ip(), &leaving);

    let not_udp = dns
        .cluster_ip()
        .protocol(Protocol::Tcp)
        .and(&dns.cluster_ip().protocol(Protocol::Sctp));
    let mut flows: Vec<_> = not_udp
        .into_iter()
        .map(|target| client.flow(target))
        .collect();
    flows
        .iter_mut()
        .for_each(|flow| assert_eq!(flow.ask().backend(), Some("leaving")));
    bed.set_endpoints(&dns, [leaving.endpoint().draining(), staying.endpoint()]);
    for (frontend, backend) in [
        (dns.cluster_ip().and(&dns.node_port(&bed.a)), &*staying),
        (other.cluster_ip(), &leaving),
        (leaving.ips.port(plan::TARGET_PORT), &leaving),
        // Another machine's port that happens to have the NodePort's number.
        (dns.node_port(&bed.lan.gateway), &bed.lan.gateway),
    ] {
        flows.extend(Flows::open(&client, &frontend, backend).0);
    }
    let before = ids(&bed.a, &flows);

    bed.set_endpoints(&dns, [staying.endpoint()]);
    stale.wait_until_answered_by(&staying);
    assert_eq!(ids(&bed.a, &flows), before);
}

fn the_settings_are_applied() {
    let bed = Bed::without_proxies();
    let read =
        |node: &Node, name: &str| node.netns.sysctl(&format!("netfilter/nf_conntrack_{name}"));
    let kernel_default = read(&bed.b, "udp_timeout");
    let conntrack = json!({
        "tcpEstablishedTimeout": "2h30m",
        "tcpCloseWaitTimeout": "90s",
        "tcpBeLiberal": true,
        "udpTimeout": "41s",
        "udpStreamTimeout": "3m",
    });
    bed.start_proxy(
        &bed.a,
        &Launch::default().config(json!({"conntrack": conntrack})),
    );
    bed.start_proxy(&bed.b, &Launch::default());
    for (name, set, default) in [
        ("tcp_timeout_established", "9000", "86400"),
        ("tcp_timeout_close_wait", "90", "3600"),
        ("tcp_be_liberal", "1", "0"),
        ("udp_timeout", "41", &kernel_default),
    ] {
        assert_eq!(
            [read(&bed.a, name), read(&bed.b, name)],
            [set, default],
            "{name}"
        );
    }
    assert_eq!(read(&bed.a, "udp_timeout_stream"), "180");
}

/// Sends one packet to each target, none of which answers.
fn attempt(client: &Host, frontend: &Frontend) {
    for target in frontend {
        assert_eq!(
            client.flow(target).ask_within(Duration::from_millis(10)),
            Outcome::Silence
        );
    }
}

#[track_caller]
fn wait_for_entries_from(node: &Node, client: &Host, count: usize) {
    for family in Family::BOTH {
        let filter = format!(
            "--orig-src {} --orig-dst {}",
            client.ips.get(family),
            plan::PUBLIC.nth(1).get(family)
        );
        eventually_eq("the client's entries", count, || {
            node.conntrack(family, &filter).len()
        });
    }
}

/// A retransmission that finds an entry passes no nat chain, and would never be translated.
fn unanswered_attempts_meet_a_new_frontend() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    attempt(&client, &plan::PUBLIC.nth(1).port(80));
    wait_for_entries_from(&bed.a, &client, Protocol::ALL.len());

    bed.serve(
        &Service::new("web").external_ips(plan::PUBLIC.nth(1)),
        [backend.endpoint()],
    );
    wait_for_entries_from(&bed.a, &client, 0);
}

fn unanswered_attempts_meet_tighter_source_ranges() {
    let bed = Bed::start();
    let [friend, stranger] = bed.a.pods(["friend", "stranger"]);
    let open = Service::new("web").load_balancer(plan::PUBLIC.nth(1));
    let web = bed.serve(&open, [Endpoint::at(plan::SPARE.nth(1))]);
    for client in [&friend, &stranger] {
        attempt(client, &web.load_balancer());
        wait_for_entries_from(&bed.a, client, Protocol::ALL.len());
    }

    bed.set_service(&open.source_ranges(friend.ips.alone().cidrs()));
    wait_for_entries_from(&bed.a, &stranger, 0);
    wait_for_entries_from(&bed.a, &friend, Protocol::ALL.len());
}

/// A bed in which no unanswered entry goes by itself. One of SCTP would, after three seconds.
fn with_lasting_attempts() -> Bed {
    let bed = Bed::start();
    for state in ["closed", "cookie_wait"] {
        let timeout = format!("netfilter/nf_conntrack_sctp_timeout_{state}");
        bed.a.netns.set_sysctl(&timeout, "600");
    }
    bed
}

fn silence(pod: &Host) {
    let firewall = Table::new(NfFamily::INet, "silence")
        .filter_chain(NfHook::Input, NfChainPolicy::Accept)
        .rule([l4proto(&["tcp", "udp", "sctp"]), DROP]);
    pod.netns.add_table(&firewall);
}

fn a_repeated_syn_reaches_the_successor_of_a_silent_endpoint() {
    let bed = Bed::start();
    let [client, silent, successor] = bed.a.pods(["client", "silent", "successor"]);
    silence(&silent);
    let service = Service::new("web").external_ips(plan::PUBLIC.nth(1));
    let web = bed.serve(&service, [silent.endpoint()]);
    thread::scope(|scope| {
        for target in &web.external_ip().protocol(Protocol::Tcp) {
            let mut flow = client.flow(target);
            scope.spawn(move || {
                assert_eq!(flow.connect_within(Duration::from_secs(20)), Ok(()));
                assert_eq!(flow.ask().backend(), Some("successor"));
            });
        }
        wait_for_entries_from(&bed.a, &client, 1);
        // Not by the barrier, whose own Service starts passes over conntrack.
        bed.api
            .put_slice(&Slice::new("web", [successor.endpoint()]));
    });
}

/// Leaves attempts of one client at an endpoint that is now draining, and of another at a ready one.
fn attempts_at_two_endpoints(bed: &Bed, clients: [&Host; 2]) -> [Endpoint; 2] {
    let [first, second] = [1, 2].map(|number| Endpoint::at(plan::SPARE.nth(number)));
    let service = Service::new("web").external_ips(plan::PUBLIC.nth(1));
    let web = bed.serve(&service, [first.clone()]);
    attempt(clients[0], &web.external_ip());
    bed.set_endpoints(&web, [first.clone().draining(), second.clone()]);
    attempt(clients[1], &web.external_ip());
    for client in clients {
        wait_for_entries_from(&bed.a, client, Protocol::ALL.len());
    }
    [first, second]
}

fn unanswered_attempts_last_as_long_as_their_endpoint_serves() {
    let bed = with_lasting_attempts();
    let [early, late] = bed.a.pods(["early", "late"]);
    let [first, _] = attempts_at_two_endpoints(&bed, [&early, &late]);

    bed.api
        .put_slice(&Slice::new("web", [first.clone().draining()]));
    wait_for_entries_from(&bed.a, &late, 0);
    wait_for_entries_from(&bed.a, &early, Protocol::ALL.len());

    bed.api.put_slice(&Slice::new("web", [first.stopped()]));
    wait_for_entries_from(&bed.a, &early, 0);
}

fn unanswered_attempts_leave_with_their_frontend() {
    let bed = with_lasting_attempts();
    let [early, late] = bed.a.pods(["early", "late"]);
    attempts_at_two_endpoints(&bed, [&early, &late]);

    bed.api.put_service(&Service::new("web"));
    wait_for_entries_from(&bed.a, &early, 0);
    wait_for_entries_from(&bed.a, &late, 0);
}

/// The endpoint was draining, so that the table no longer names it.
fn unanswered_attempts_to_an_endpoint_that_left_meanwhile_are_cleared_at_the_start() {
    let bed = with_lasting_attempts();
    let [early, late] = bed.a.pods(["early", "late"]);
    let [_, second] = attempts_at_two_endpoints(&bed, [&early, &late]);

    bed.proxy(&bed.a).kill();
    bed.api.put_slice(&Slice::new("web", [second]));
    bed.start_proxy(&bed.a, &Launch::default());
    wait_for_entries_from(&bed.a, &early, 0);
    wait_for_entries_from(&bed.a, &late, Protocol::ALL.len());
}
