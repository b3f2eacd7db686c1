//! A node with a client pod, and one backend pod that has every endpoint's address.
//!
//! One thread plays both ends, so no packet waits for the scheduler.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use sluice_integration::{Family, Host, Node, Pod, Subnet, plan, wait_within};
use socket2::{Domain, SockRef, Socket, Type};

use crate::workload::{Change, TARGET_PORT, cluster_ip};

/// The client's addresses. Each connection takes the next, so affinity cannot hide an endpoint.
const CLIENTS: Subnet = plan::PODS.part(1, 15);

/// kube-proxy may take minutes to start.
const START: Duration = Duration::from_secs(600);

pub struct Station {
    pub node: Host,
    client: Pod,
    listener: TcpListener,
    _backend: Pod,
    sources: Cell<u32>,
}

pub struct Connection {
    pub handshake: Duration,
    client: TcpStream,
    server: TcpStream,
}

impl Station {
    pub fn on(node: &Node) -> Self {
        let [client, backend] = node.pods(["client", "backend"]);
        for (pod, subnet) in [(&client, CLIENTS), (&backend, plan::SPARE)] {
            let cidr = subnet.cidr(Family::V4);
            pod.netns.ip(&format!("route add local {cidr} dev lo"));
            node.route(subnet, pod.ips);
        }
        let listener = backend
            .netns
            .enter(|| TcpListener::bind(("0.0.0.0", TARGET_PORT)));
        Self {
            node: Host::clone(node),
            listener: listener.expect("listen as the endpoints"),
            client,
            _backend: backend,
            sources: Cell::new(0),
        }
    }

    /// An address and port that no recent flow had.
    fn source(&self) -> SocketAddr {
        let number = self.sources.replace(self.sources.get() + 1);
        let addresses = (1 << CLIENTS.host_bits) - 2;
        let port = u16::try_from(11_000 + number / addresses).expect("a port");
        (CLIENTS.nth(1 + number % addresses).v4, port).into()
    }

    fn connect_within(&self, service: u32, patience: Duration) -> io::Result<Connection> {
        let open = || Socket::new(Domain::IPV4, Type::STREAM, None);
        let socket = self.client.netns.enter(open)?;
        let source = self.source();
        socket.bind(&source.into())?;
        // Closing with a reset leaves no TIME_WAIT, and soon frees the conntrack entry.
        socket.set_linger(Some(Duration::ZERO))?;
        let frontend = SocketAddr::from((cluster_ip(service), plan::SERVICE_PORT)).into();
        let began = Instant::now();
        socket.connect_timeout(&frontend, patience)?;
        let handshake = began.elapsed();
        loop {
            // An attempt that was given up may have got through after all.
            let (server, peer) = self.listener.accept()?;
            SockRef::from(&server).set_linger(Some(Duration::ZERO))?;
            if peer == source {
                return Ok(Connection {
                    handshake,
                    client: socket.into(),
                    server,
                });
            }
        }
    }

    /// Gives up before TCP would repeat a lost SYN.
    pub fn connect(&self, service: u32) -> Connection {
        self.connect_within(service, Duration::from_millis(900))
            .unwrap_or_else(|error| panic!("Service {service} does not forward: {error}"))
    }

    /// Tries again every few milliseconds.
    pub fn wait_for_service(&self, service: u32, mut while_waiting: impl FnMut()) {
        const PAUSE: Duration = Duration::from_millis(5);
        let began = Instant::now();
        while let Err(error) = self.connect_within(service, PAUSE) {
            assert!(began.elapsed() < START, "Service {service}: {error}");
            while_waiting();
            if error.kind() != ErrorKind::TimedOut {
                std::thread::sleep(PAUSE);
            }
        }
    }

    /// Connects until the new endpoint answers. `pool` is the number of the Service's endpoints.
    pub fn check(&self, change: &Change, pool: u32) -> Result<(), &'static str> {
        // A fair draw misses so often less than once in 10¹³ times.
        for _ in 0..30 * pool {
            match self.connect(change.slice.service).endpoint() {
                ip if ip == change.new => return Ok(()),
                ip if ip == change.old => return Err("the old endpoint still gets connections"),
                _ => {}
            }
        }
        Err("the new endpoint gets no connections")
    }

    pub fn wait_for_change(&self, change: &Change, pool: u32) {
        wait_within(START, "a change", || self.check(change, pool));
    }

    /// Sends one datagram each on so many new flows.
    pub fn open_udp_flows(&self, to: SocketAddr, flows: u32) {
        self.client.netns.enter(|| {
            for _ in 0..flows {
                let sent = UdpSocket::bind(self.source()).and_then(|udp| udp.send_to(&[0], to));
                sent.expect("send a datagram");
            }
        });
    }
}

impl Connection {
    fn endpoint(&self) -> IpAddr {
        self.server.local_addr().expect("a local address").ip()
    }

    /// Bytes per second, in segments as large as Ethernet's. Offloaded ones would hide the rules.
    pub fn throughput(&mut self, segments: u32) -> f64 {
        let mut segment = [0; 1400];
        self.client.set_nodelay(true).expect("send at once");
        let began = Instant::now();
        for _ in 0..segments {
            let sent = self.client.write_all(&segment);
            sent.and_then(|()| self.server.read_exact(&mut segment))
                .expect("an open connection");
        }
        f64::from(segments) * segment.len() as f64 / began.elapsed().as_secs_f64()
    }
}
