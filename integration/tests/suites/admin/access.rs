//! Whom the admin API answers.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{Uid, setfsuid};
use sluice_integration::{Bed, Endpoint, Family, Host, Ips, Launch, Protocol, Service, wait_for};
use sluice_proto::admin::{self as api, PORT};
use socket2::{Domain, Socket, Type};

use super::client::sluice;

// Each needs a second user id.
tests![
    on_loopback_only_root_and_the_agents_user_are_answered,
    a_wildcard_answers_other_hosts_and_no_other_local_user,
    a_client_that_shuts_its_end_early_is_still_known,
    refused_users_take_no_room_from_root,
];

const ROOT: u32 = 0;
const AGENT: u32 = 999;
const STRANGER: u32 = 1000;

const REQUEST: &[u8] = b"GET /v1/status HTTP/1.0\r\n\r\n";

/// A socket belongs to the file system user of the thread that makes it.
fn socket_of(user: u32, host: &Host, to: SocketAddr) -> Socket {
    host.netns.enter(|| {
        let before = setfsuid(Uid::from_raw(user));
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None);
        setfsuid(before);
        socket.expect("a socket")
    })
}

fn connect(socket: Socket, to: SocketAddr) -> TcpStream {
    let patience = Duration::from_secs(20);
    socket.set_read_timeout(Some(patience)).expect("a timeout");
    let connected = socket.connect_timeout(&to.into(), patience);
    connected.expect("a connection");
    socket.into()
}

fn dial(user: u32, host: &Host, to: SocketAddr) -> TcpStream {
    connect(socket_of(user, host, to), to)
}

fn status(mut stream: TcpStream) -> u16 {
    stream.write_all(REQUEST).expect("room to write");
    read_status(stream)
}

/// A refusal must say why, and nothing else.
fn read_status(mut stream: TcpStream) -> u16 {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).expect("an answer");
    let (head, body) = answer.split_once("\r\n\r\n").expect("a response");
    let status = head[9..12].parse().expect("a status");
    if status != 200 {
        let failure: api::Failure = serde_json::from_str(body).expect("an error in JSON");
        assert!(failure.error.contains("user"), "{failure:?}");
    }
    status
}

fn start(bed: &Bed, launch: Launch, at: SocketAddr) {
    let launch = launch.flag(&format!("--admin-bind-address={at}"));
    bed.start_proxy(&bed.a, &launch);
    let connect = || bed.a.netns.enter(|| TcpStream::connect(at));
    wait_for("the admin port", connect);
}

/// With its one capability.
fn as_in_the_chart() -> Launch {
    sluice().under(&["setpriv", "--bounding-set=-all,+net_admin"])
}

fn at(ip: impl Into<IpAddr>) -> SocketAddr {
    SocketAddr::new(ip.into(), PORT)
}

fn on_loopback_only_root_and_the_agents_user_are_answered() {
    let bed = Bed::without_proxies();
    // The second capability lets it read the bed's files.
    let launch = sluice().under(&[
        "setpriv",
        &format!("--reuid={AGENT}"),
        "--inh-caps=+net_admin,+dac_read_search",
        "--ambient-caps=+net_admin,+dac_read_search",
    ]);
    let v4 = at(Ipv4Addr::LOCALHOST);
    let mapped = at(Ipv4Addr::LOCALHOST.to_ipv6_mapped());
    let v6 = at(Ipv6Addr::LOCALHOST);
    for (address, ways) in [(v4, vec![v4, mapped]), (v6, vec![v6])] {
        start(&bed, launch.clone(), address);
        for to in ways {
            let seen = [ROOT, AGENT, STRANGER].map(|user| status(dial(user, &bed.a, to)));
            assert_eq!(seen, [200, 200, 403], "{to}");
        }
        bed.proxy(&bed.a).kill();
    }
}

fn a_wildcard_answers_other_hosts_and_no_other_local_user() {
    let bed = Bed::without_proxies();
    start(&bed, as_in_the_chart(), at(Ipv4Addr::UNSPECIFIED));
    let pod = bed.a.pod("pod");
    let endpoint = Endpoint::at(bed.a.ips).port(PORT);
    let service = bed.serve(&Service::new("admin"), [endpoint]);
    for family in Family::BOTH {
        let own = [Ips::LOOPBACK, bed.a.ips].map(|ips| ips.get(family));
        for source in own {
            for to in own.map(at) {
                let seen = [ROOT, STRANGER].map(|user| {
                    let socket = socket_of(user, &bed.a, to);
                    let source = SocketAddr::new(source, 0);
                    socket.bind(&source.into()).expect("a local address");
                    status(connect(socket, to))
                });
                assert_eq!(seen, [200, 403], "from {source} to {to}");
            }
        }

        // No socket has the addresses that the agent sees, just as for a remote client.
        let translated = service.cluster_ip().target(family, Protocol::Tcp).address;
        assert_eq!(status(dial(STRANGER, &bed.a, translated)), 403);
        let to = at(Ips::LOOPBACK.get(family));
        let bound = socket_of(STRANGER, &bed.a, to);
        bound.bind_device(Some(b"lo")).expect("an interface");
        assert_eq!(status(connect(bound, to)), 403);

        let to = at(bed.a.ips.get(family));
        assert_eq!(status(dial(STRANGER, &bed.outside, to)), 200);
        assert_eq!(status(dial(STRANGER, &pod, to)), 200);
    }
}

fn a_client_that_shuts_its_end_early_is_still_known() {
    let bed = Bed::without_proxies();
    let to = at(Ipv4Addr::LOCALHOST);
    start(&bed, as_in_the_chart(), to);
    let agent = bed.proxy(&bed.a);
    agent.signal(Signal::SIGSTOP);
    let mut stream = dial(STRANGER, &bed.a, to);
    stream.write_all(REQUEST).expect("room to write");
    stream.shutdown(Shutdown::Write).expect("a connection");
    agent.signal(Signal::SIGCONT);
    assert_eq!(read_status(stream), 403);
}

fn refused_users_take_no_room_from_root() {
    let bed = Bed::without_proxies();
    let to = at(Ipv4Addr::LOCALHOST);
    start(&bed, as_in_the_chart(), to);
    let oldest = dial(ROOT, &bed.a, to);
    let _crowd = Vec::from_iter((0..300).map(|_| dial(STRANGER, &bed.a, to)));
    // Connections are taken in order, so the whole crowd has been let in before this one.
    assert_eq!(status(dial(ROOT, &bed.a, to)), 200);
    assert_eq!(status(oldest), 200);
}
