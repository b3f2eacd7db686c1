//! Settings that must mean to Sluice what they mean to kube-proxy.

use std::fs;

use serde_json::{Value, json};
use sluice_integration::network::Netns;
use sluice_integration::{
    Bed, Family, Ips, Launch, Process, Program, Protocol, Proxy, Service, plan, sandbox,
};

tests![
    numbers_are_read_as_kube_proxy_reads_them,
    the_port_flags_do_what_they_do_for_kube_proxy,
    flags_without_a_mode_serve_node_ports_on_all_addresses,
    primary_combines_with_cidrs,
    ipv6_is_served_if_one_interface_has_it,
];

/// The line for `conntrack.min` in what the program writes back.
fn written_minimum(program: Program, netns: &Netns, number: &str) -> String {
    let directory = sandbox::directory();
    let [given, written] = ["given", "written"].map(|name| directory.path().join(name));
    let header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration";
    fs::write(&given, format!("{header}\nconntrack:\n  min: {number}\n")).expect("a file");
    let mut command = sandbox::command(&program.path());
    command.arg("--config").arg(given);
    command.arg("--write-config-to").arg(&written);
    let finished = Process::spawn(&format!("{program:?}"), netns, &mut command).wait();
    assert!(finished.status.success(), "{number}: {finished:?}");
    let written = fs::read_to_string(written).expect("a written file");
    let line = written.lines().find(|line| line.contains(" min:"));
    line.expect("a minimum").trim().to_owned()
}

fn numbers_are_read_as_kube_proxy_reads_them() {
    let netns = Netns::create();
    let numbers = "14.0 14. 1.048576e+06 .1e2 -0.0 1_0.0 1_4 +14 016 09 0o16 0XE 0x_e 0b11";
    for number in numbers.split(' ') {
        let [theirs, ours] = [Program::KubeProxy, Program::Sluice]
            .map(|program| written_minimum(program, &netns, number));
        assert_eq!(ours, theirs, "{number}");
    }
}

fn with_flags(program: Program, flags: &str) -> Launch {
    let launch = Launch::of(program).without_file();
    let flags = flags.split_whitespace();
    flags.fold(launch.flag("--conntrack-max-per-core=0"), Launch::flag)
}

fn the_port_flags_do_what_they_do_for_kube_proxy() {
    let bed = Bed::without_proxies();
    for program in [Program::KubeProxy, Program::Sluice] {
        let is_open = |port| bed.a.get((Ips::LOOPBACK.v4, port).into(), "/").is_ok();
        let flags = "--metrics-bind-address=127.0.0.1 --metrics-port=7001 --healthz-port=7002";
        let proxy = bed.spawn_proxy(&bed.a, &with_flags(program, flags));
        assert_eq!(proxy.get(7001, "/metrics").status, 200);
        let health: Value = proxy.health("/livez").json();
        assert!(health["currentTime"].is_string(), "{health}");
        assert!(
            !is_open(7002) && !is_open(Proxy::METRICS_PORT),
            "{program:?}"
        );
        proxy.terminate();

        let proxy = bed.spawn_proxy(&bed.a, &with_flags(program, "--healthz-port=0"));
        proxy.metrics();
        assert!(!is_open(Proxy::HEALTH_PORT), "{program:?}");
        proxy.terminate();
    }
}

fn flags_without_a_mode_serve_node_ports_on_all_addresses() {
    let bed = Bed::without_proxies();
    let backend = bed.a.pod("backend");
    bed.start_proxy(&bed.a, &with_flags(Program::Sluice, ""));
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
    let secondary = bed.a.pod_gateway().port(web.node_port_number());
    bed.outside.assert_reaches(&secondary, &[&backend]);
}

fn primary_combines_with_cidrs() {
    let bed = Bed::without_proxies();
    let backend = bed.a.pod("backend");
    let named = bed.a.add_addresses("eth0", plan::PUBLIC.nth(9));
    let [v4, v6] = plan::PUBLIC.cidrs();
    let config = json!({"nodePortAddresses": ["primary", v4, v6]});
    bed.start_proxy(&bed.a, &Launch::of(Program::Sluice).config(config));
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
    let selected = web.node_port(&bed.a).and(&web.node_port(&named));
    bed.outside.assert_reaches(&selected, &[&backend]);
    let other = bed.a.pod_gateway().port(web.node_port_number());
    bed.outside.assert_refused(&other.protocol(Protocol::Tcp));
}

/// Docker sets a container up like this.
fn ipv6_is_served_if_one_interface_has_it() {
    let bed = Bed::without_proxies();
    let netns = &bed.a.netns;
    netns.set_sysctl("ipv6/conf/all/disable_ipv6", "1");
    netns.set_sysctl("ipv6/conf/eth0/disable_ipv6", "0");
    let (own, gateway) = (bed.a.ips.v6, plan::GATEWAY.v6);
    netns.ip(&format!(
        "address add {own}/64 dev eth0 nodad\nroute add default via {gateway} dev eth0"
    ));
    let backend = bed.b.host_pod("backend", plan::TARGET_PORT);
    bed.start_proxy(&bed.a, &Launch::default());
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    bed.a
        .assert_reaches(&web.cluster_ip().family(Family::V6), &[&backend]);
}
