//! Anything with a name, a network namespace and an address of each family.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde_json::Value;

use super::address::{Family, Ips, Subnet};
use super::netns::Netns;
use crate::wait::{eventually, wait_for};

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub netns: Netns,
    /// The addresses that its probes come from and its servers listen on.
    pub ips: Ips,
    ports_used: Arc<AtomicU32>,
}

/// An HTTP response.
#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

impl Host {
    pub(crate) fn new(name: &str, netns: Netns, ips: Ips) -> Self {
        Self {
            name: name.to_owned(),
            netns,
            ips,
            ports_used: Arc::default(),
        }
    }

    /// Brings up `eth0` with this host's addresses, and routes everything else through `router`.
    pub(crate) fn configure(&self, subnet: Subnet, router: Ips) {
        let commands = Family::BOTH.map(|family| {
            let (ip, router) = (self.ips.get(family), router.get(family));
            let length = subnet.prefix_length(family);
            format!(
                "address add {ip}/{length} dev eth0 {}
                 route add default via {router} dev eth0 onlink",
                no_dad(family)
            )
        });
        let commands = commands.join("\n");
        self.netns.ip(&format!("link set eth0 up\n{commands}"));
    }

    /// Gives an interface more addresses, and returns this host as it is known by them.
    pub fn add_addresses(&self, interface: &str, ips: Ips) -> Self {
        self.assign(interface, ips, ips.alone());
        // The kernel adds an IPv6 address's local route in the background, even with `nodad`.
        let show = format!("route show table local {}", ips.v6);
        eventually("the local route of a new address", || {
            let routes = self
                .netns
                .run("ip", &["-6", "-batch", "-"], &format!("{show}\n"));
            !routes.is_empty()
        });
        self.known_as(ips)
    }

    /// The same host, sending from and listening on others of its addresses.
    pub fn known_as(&self, ips: Ips) -> Self {
        Self {
            ips,
            ..self.clone()
        }
    }

    pub fn remove_addresses(&self, interface: &str, ips: Ips) {
        let cidrs = ips.alone().cidrs();
        let commands = cidrs.map(|cidr| format!("address delete {cidr} dev {interface}"));
        self.netns.ip(&commands.join("\n"));
    }

    pub(crate) fn assign(&self, interface: &str, ips: Ips, subnet: Subnet) {
        let commands = Family::BOTH.map(|family| {
            let (ip, length) = (ips.get(family), subnet.prefix_length(family));
            let flags = no_dad(family);
            format!("address add {ip}/{length} dev {interface} {flags}")
        });
        self.netns.ip(&commands.join("\n"));
    }

    pub fn route(&self, subnet: Subnet, via: Ips) {
        let commands = Family::BOTH.map(|family| {
            let (cidr, via) = (subnet.cidr(family), via.get(family));
            format!("route replace {cidr} via {via}")
        });
        self.netns.ip(&commands.join("\n"));
    }

    /// Waits until packets pass a new link, which the kernel activates in the background.
    pub(crate) fn wait_for_link(&self, peer: Ips) {
        const CLOSED_PORT: u16 = 9;
        for ip in peer.both() {
            let address = SocketAddr::new(ip, CLOSED_PORT);
            let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(50));
            wait_for(&format!("the link of {}", self.name), || {
                match self.netns.enter(connect) {
                    Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(()),
                    outcome => Err((address, outcome)),
                }
            });
        }
    }

    /// A source port that no recent flow had, so that conntrack sees a new connection.
    pub(crate) fn fresh_port(&self) -> u16 {
        // Above the proxies' own ports, and below NodePorts and ephemeral ports.
        let offset = self.ports_used.fetch_add(1, Ordering::Relaxed) % 19_000;
        11_000 + offset as u16
    }

    /// Makes an HTTP request. Any status is a response.
    pub fn get(&self, address: SocketAddr, path: &str) -> Result<Response, ureq::Error> {
        let request = ureq::get(format!("http://{address}{path}"))
            .config()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(5)))
            .build();
        let (head, mut body) = self.netns.enter(|| request.call())?.into_parts();
        Ok(Response {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_string()?,
        })
    }
}

/// Without this flag an IPv6 address is unusable for a moment, even with detection switched off.
fn no_dad(family: Family) -> &'static str {
    match family {
        Family::V4 => "",
        Family::V6 => "nodad",
    }
}
