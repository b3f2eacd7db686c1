//! Under `route_localnet`, which kube-proxy and kind leave set, loopback stays the node's own.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use sluice_integration::network::ruleset::{
    DROP, NfChainPolicy, NfFamily, NfHook, Table, ct_state,
};
use sluice_integration::{Bed, Family, Frontend, Host, Ips, Launch, Program, Protocol};

tests![
    a_neighbour_reaches_nothing_on_loopback,
    a_neighbour_cannot_pass_for_loopback,
    a_rule_that_leads_to_loopback_still_works,
    a_flow_from_before_the_table_goes_on,
];

const PRIVATE: Ips = Ips {
    v4: Ipv4Addr::new(127, 0, 0, 9),
    ..Ips::LOOPBACK
};
const PORT: u16 = 7000;

fn open_bed() -> Bed {
    let bed = Bed::without_proxies();
    for host in [&*bed.a, &bed.outside] {
        host.netns.set_sysctl("ipv4/conf/all/route_localnet", "1");
    }
    bed
}

fn start(bed: &Bed) {
    bed.start_proxy(&bed.a, &Launch::of(Program::Sluice));
}

fn private() -> Frontend {
    PRIVATE.port(PORT).family(Family::V4)
}

fn a_neighbour_reaches_nothing_on_loopback() {
    let bed = open_bed();
    let _server = bed.a.known_as(PRIVATE).listen(PORT);
    bed.outside.netns.ip(&format!(
        "address delete 127.0.0.1/8 dev lo\nroute add 127.0.0.0/8 via {}",
        bed.a.ips.v4
    ));
    bed.outside.assert_reaches(&private(), &[&bed.a]);

    start(&bed);
    bed.outside.assert_dropped(&private());
    bed.a.assert_reaches(&private(), &[&bed.a]);
    let agent = bed.proxy(&bed.a);
    assert!(!agent.terminate().output.contains("route_localnet"));
    // The guard does not need the lease.
    bed.a.netns.nft("flush set ip sluice lease");
    bed.outside.assert_dropped(&private());
}

fn bind(host: &Host, ip: Ipv4Addr, port: u16) -> UdpSocket {
    let socket = host.netns.enter(|| UdpSocket::bind((ip, port)));
    let socket = socket.expect("a free port");
    let patience = Some(Duration::from_secs(20));
    socket.set_read_timeout(patience).expect("a timeout");
    socket
}

fn receive(socket: &UdpSocket) -> String {
    let mut buffer = [0; 16];
    let length = socket.recv(&mut buffer).expect("a datagram");
    String::from_utf8_lossy(&buffer[..length]).into_owned()
}

fn send(from: &UdpSocket, to: &UdpSocket, text: &str) {
    let to = to.local_addr().expect("an address");
    from.send_to(text.as_bytes(), to).expect("room to send");
}

fn a_neighbour_cannot_pass_for_loopback() {
    let bed = open_bed();
    let server = bind(&bed.a, bed.a.ips.v4, PORT);
    let from = |ip| bind(&bed.outside, ip, 0);
    send(&from(PRIVATE.v4), &server, "before");
    assert_eq!(receive(&server), "before");

    start(&bed);
    send(&from(PRIVATE.v4), &server, "from loopback");
    send(&from(bed.outside.ips.v4), &server, "from outside");
    assert_eq!(receive(&server), "from outside");
}

/// kind offers Docker's resolver, which is on loopback, at another address.
fn a_rule_that_leads_to_loopback_still_works() {
    let bed = open_bed();
    let pod = bed.a.pod("pod");
    let _server = bed.a.known_as(PRIVATE).listen(PORT);
    let resolver = bed.lan.gateway.ips;
    let (from, to) = (resolver.v4, PRIVATE.v4);
    let rule = format!("-t nat -A PREROUTING -d {from} -j DNAT --to-destination {to}");
    let rule = Vec::from_iter(rule.split(' '));
    bed.a.netns.run("iptables", &rule, "");

    start(&bed);
    let resolver = resolver.port(PORT).family(Family::V4);
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        pod.assert_reaches(&resolver.protocol(protocol), &[&bed.a]);
    }
}

/// A flow that is tracked and never answered passes the nat chains with each packet.
fn a_flow_from_before_the_table_goes_on() {
    let bed = open_bed();
    let firewall = Table::new(NfFamily::IP, "firewall")
        .filter_chain(NfHook::Input, NfChainPolicy::Accept)
        .rule([ct_state("invalid"), DROP]);
    bed.a.netns.add_table(&firewall);
    let server = bind(&bed.a, PRIVATE.v4, PORT);
    let client = bind(&bed.a, Ipv4Addr::LOCALHOST, 0);
    send(&client, &server, "before");
    assert_eq!(receive(&server), "before");

    start(&bed);
    send(&client, &server, "after");
    assert_eq!(receive(&server), "after");
}
