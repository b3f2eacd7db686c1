//! What passes through one relayed connection, and how it ends.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use sluice_integration::{Bed, Family, Launch, Pod, Program, Proxy, eventually, wait_for};
use socket2::SockRef;

use super::{PORT, UNBOUND, iptables_mode, start, web};

tests![
    a_large_transfer_arrives_whole_after_a_half_close,
    a_reset_is_passed_on,
    an_answer_and_reset_before_the_relay_wakes_are_passed_on,
    connections_past_the_limit_are_reset_and_starve_nothing,
];

const SERVER_PORT: u16 = 7000;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));

/// A Service whose one endpoint is a listener of the test's.
struct Registry {
    listener: TcpListener,
    pod: Pod,
    bed: Bed,
}

impl Registry {
    fn start(launch: &Launch) -> Self {
        let bed = start(launch);
        let pod = bed.b.pod("registry");
        let bind = || TcpListener::bind((pod.ips.v4, SERVER_PORT));
        let listener = pod.netns.enter(bind).expect("a free port");
        SockRef::from(&listener)
            .set_read_timeout(PATIENCE)
            .expect("a timeout");
        bed.serve(&web(), [pod.endpoint().port(SERVER_PORT)]);
        Self { listener, pod, bed }
    }

    fn dial(&self) -> io::Result<TcpStream> {
        let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, PORT));
        let client = self.bed.a.netns.enter(connect)?;
        client.set_read_timeout(PATIENCE)?;
        Ok(client)
    }

    /// The client's end of a new connection, and the server's.
    fn connect(&self) -> (TcpStream, TcpStream) {
        let client = wait_for("the port to open", || self.dial());
        let (server, _) = self.listener.accept().expect("a connection");
        (client, server)
    }
}

fn reset(stream: TcpStream) {
    let linger = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
    linger.expect("a linger time");
}

/// What arrives, and whether it ends in an error.
fn read_all(mut stream: &TcpStream) -> (String, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).err();
    let text = String::from_utf8(bytes).expect("text");
    (text, error.map(|error| error.kind()))
}

fn descriptors(agent: &Proxy) -> usize {
    agent.proc().fd_count().expect("the agent's descriptors")
}

fn a_large_transfer_arrives_whole_after_a_half_close() {
    const BLOCKS: usize = 128;
    // Its period is a prime, so a lost or repeated buffer shows.
    let block = Vec::from_iter((0..=250).cycle().take(251 * 4096));
    let send = |mut stream: &TcpStream| {
        (0..BLOCKS).for_each(|_| stream.write_all(&block).expect("room to write"));
        stream.shutdown(Shutdown::Write).expect("a connection");
    };
    let receive = |mut stream: &TcpStream| {
        let mut received = vec![0; block.len()];
        for number in 0..BLOCKS {
            stream.read_exact(&mut received).expect("a block");
            assert!(received == block, "block {number} differs");
        }
        assert_eq!(read_all(stream), (String::new(), None));
    };
    let registry = Registry::start(&iptables_mode(Program::Sluice));
    let agent = registry.bed.proxy(&registry.bed.a);
    let (client, server) = registry.connect();
    let before = agent.memory_kib(|status| status.rssanon);
    thread::scope(|scope| {
        scope.spawn(|| {
            receive(&server);
            send(&server);
        });
        send(&client);
        receive(&client);
    });
    let after = agent.memory_kib(|status| status.rssanon);
    assert!(after < before + 8192, "from {before} KiB to {after} KiB");
}

fn an_answer_and_reset_before_the_relay_wakes_are_passed_on() {
    let registry = Registry::start(&iptables_mode(Program::Sluice));
    let node = &registry.bed.a;
    let agent = registry.bed.proxy(node);
    registry.pod.fall_silent();
    let client = wait_for("the port to open", || registry.dial());
    let to_server = format!("-p tcp --reply-port-src {SERVER_PORT}");
    eventually("the relay's SYN", || {
        !node.conntrack(Family::V4, &to_server).is_empty()
    });
    agent.signal(Signal::SIGSTOP);
    registry.pod.recover();
    let (mut server, _) = registry.listener.accept().expect("the repeated SYN");
    server.write_all(b"denied").expect("room to write");
    reset(server);
    agent.signal(Signal::SIGCONT);
    assert_eq!(
        read_all(&client),
        ("denied".to_owned(), Some(ErrorKind::ConnectionReset))
    );
}

fn a_reset_is_passed_on() {
    let was_reset = |text: &str| (text.to_owned(), Some(ErrorKind::ConnectionReset));
    let registry = Registry::start(&iptables_mode(Program::Sluice));
    let agent = registry.bed.proxy(&registry.bed.a);

    let (client, mut server) = registry.connect();
    server.write_all(b"denied").expect("room to write");
    reset(server);
    assert_eq!(read_all(&client), was_reset("denied"));

    let (client, server) = registry.connect();
    reset(client);
    assert_eq!(read_all(&server), was_reset(""));

    // The relay no longer reads from a client that has finished.
    let (client, server) = registry.connect();
    client.shutdown(Shutdown::Write).expect("a connection");
    assert_eq!(read_all(&server), (String::new(), None));
    reset(client);
    eventually("a reset", || {
        server.take_error().expect("a socket").is_some()
    });

    let (client, server) = registry.connect();
    agent.kill();
    assert_eq!(read_all(&client), was_reset(""));
    assert_eq!(read_all(&server), was_reset(""));
}

fn connections_past_the_limit_are_reset_and_starve_nothing() {
    const ROOM: usize = 30;
    let launch = iptables_mode(Program::Sluice).under(&["prlimit", "--nofile=512:512"]);
    let registry = Registry::start(&launch);
    let bed = &registry.bed;
    let agent = bed.proxy(&bed.a);
    let open = Vec::from_iter((0..ROOM).map(|_| registry.connect()));
    for _ in 0..600 {
        let error = match registry.dial() {
            Ok(client) => read_all(&client).1,
            Err(error) => Some(error.kind()),
        };
        assert_eq!(error, Some(ErrorKind::ConnectionReset));
    }
    agent.wait_for_line(&["limit of 512 open files", "30 connections"]);
    agent.wait_for_metric(UNBOUND, 1.0);
    bed.sync();
    assert_eq!(agent.health("/livez").status, 200);

    let full = descriptors(&agent);
    drop(open);
    agent.wait_for_metric(UNBOUND, 0.0);
    eventually("the descriptors to be closed", || {
        descriptors(&agent) <= full - ROOM
    });
    let (mut client, server) = registry.connect();
    client.write_all(b"again").expect("room to write");
    drop(client);
    assert_eq!(read_all(&server), ("again".to_owned(), None));
}
