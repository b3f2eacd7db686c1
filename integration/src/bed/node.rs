//! Nodes and their pods.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};

use serde_json::{Value, json};

use crate::api::Endpoint;
use crate::network::{Family, Host, Ips, Lan, Netns, Subnet, plan};
use crate::traffic::Server;

pub struct Node {
    host: Host,
    /// The lower half is for routed pods, and the upper half for those on the bridge.
    pub pod_cidr: Subnet,
    pub zone: String,
    pods: AtomicU32,
    bridge: Once,
}

/// A backend that answers probes with its name, and can send probes too.
pub struct Pod {
    host: Host,
    node: String,
    port: u16,
    server: Mutex<Option<Server>>,
}

impl Node {
    /// The bridge of [`Self::bridged_pod`].
    pub const BRIDGE: &str = "cni0";
    /// How the names of the interfaces of [`Self::pod`] start.
    pub const POD_INTERFACE_PREFIX: &str = "pod";

    pub(crate) fn create(lan: &Lan, suffix: &str, number: u32) -> Self {
        let netns = Netns::create();
        netns.set_sysctl("ipv4/ip_forward", "1");
        netns.set_sysctl("ipv6/conf/all/forwarding", "1");
        let (name, ips) = (format!("node-{suffix}"), plan::LAN.nth(10 + number));
        Self {
            host: lan.plug(&name, netns, ips, plan::GATEWAY),
            pod_cidr: plan::PODS.part(number, 8),
            zone: format!("zone-{suffix}"),
            pods: AtomicU32::new(0),
            bridge: Once::new(),
        }
    }

    /// The Node, as a kubelet would register it.
    pub fn object(&self) -> Value {
        let addresses = self.ips.both();
        let addresses = addresses.map(|ip| json!({"type": "InternalIP", "address": ip}));
        json!({
            "metadata": {"name": self.name, "labels": {"topology.kubernetes.io/zone": self.zone}},
            "spec": {"podCIDRs": self.pod_cidr.cidrs()},
            "status": {"addresses": addresses},
        })
    }

    /// The node's addresses as its routed pods see them, and so where masqueraded packets come from.
    pub fn pod_gateway(&self) -> Ips {
        self.pod_cidr.nth(1)
    }

    /// The same for the pods on its bridge.
    pub fn bridge_gateway(&self) -> Ips {
        self.bridge_subnet().nth(1)
    }

    fn bridge_subnet(&self) -> Subnet {
        self.pod_cidr.part(1, 7)
    }

    /// A pod behind a veth of its own, as Calico or the `ptp` plugin would wire it.
    pub fn pod(&self, name: &str) -> Pod {
        let (interface, host) = self.new_pod(name, Self::POD_INTERFACE_PREFIX, self.pod_cidr);
        self.add_addresses(&interface, self.pod_gateway());
        let routes = host.ips.both();
        let routes = routes.map(|ip| format!("route add {ip} dev {interface}"));
        self.netns.ip(&routes.join("\n"));
        host.configure(host.ips.alone(), self.pod_gateway());
        self.start_pod(host)
    }

    pub fn pods<const N: usize>(&self, names: [&str; N]) -> [Pod; N] {
        names.map(|name| self.pod(name))
    }

    /// A pod on a bridge with `br_netfilter` and hairpin mode, as Flannel would wire it.
    pub fn bridged_pod(&self, name: &str) -> Pod {
        let (bridge, subnet) = (Self::BRIDGE, self.bridge_subnet());
        self.bridge.call_once(|| {
            self.netns.add_bridge(bridge);
            self.assign(bridge, self.bridge_gateway(), subnet);
            self.netns.set_sysctl("bridge/bridge-nf-call-iptables", "1");
            self.netns
                .set_sysctl("bridge/bridge-nf-call-ip6tables", "1");
        });
        let (interface, host) = self.new_pod(name, "veth", subnet);
        self.netns.ip(&format!(
            "link set {interface} master {bridge}
             link set {interface} type bridge_slave hairpin on"
        ));
        host.configure(subnet, self.bridge_gateway());
        self.start_pod(host)
    }

    /// A pod with `hostNetwork: true`.
    pub fn host_pod(&self, name: &str, port: u16) -> Pod {
        let mut host = self.host.clone();
        host.name = name.to_owned();
        Pod::start(host, self, port)
    }

    fn new_pod(&self, name: &str, prefix: &str, subnet: Subnet) -> (String, Host) {
        let number = 2 + self.pods.fetch_add(1, Ordering::Relaxed);
        let interface = format!("{prefix}{number}");
        let host = Host::new(name, Netns::create(), subnet.nth(number));
        self.netns.link(&interface, &host.netns, "eth0");
        (interface, host)
    }

    fn start_pod(&self, host: Host) -> Pod {
        // In this direction, because the node may have a firewall.
        self.wait_for_link(host.ips);
        Pod::start(host, self, plan::TARGET_PORT)
    }

    /// One family's table of Sluice, as `nft` lists it.
    pub fn table(&self, family: Family) -> String {
        let list = format!("list table {} sluice", family.nft());
        self.netns.nft(&list)
    }

    /// The same without the sets that count, whose elements outlast a Service by some seconds.
    #[track_caller]
    pub fn routing(&self, family: Family) -> String {
        let table = self.table(family);
        let counts =
            |object: &&str| object.contains("set counted-") || object.contains("set clients-");
        table.split("\n\n").filter(|it| !counts(it)).collect()
    }

    /// The lines of `conntrack --dump` for one family that match `filter`, such as `-p udp`.
    ///
    /// `conntrack` refuses a mistyped option. A wrong value matches nothing, so see a
    /// filter match before waiting for its entries to go.
    #[track_caller]
    pub fn conntrack(&self, family: Family, filter: &str) -> Vec<String> {
        let family = family.to_string().to_lowercase();
        let mut arguments = vec!["--dump", "--family", &family];
        arguments.extend(filter.split_whitespace());
        let dump = self.netns.run("conntrack", &arguments, "");
        dump.lines().map(str::to_owned).collect()
    }
}

impl Pod {
    fn start(host: Host, node: &Node, port: u16) -> Self {
        Self {
            server: Mutex::new(Some(host.listen(port))),
            host,
            node: node.name.clone(),
            port,
        }
    }

    /// Closes its listeners, so that its kernel refuses. Open connections are still served.
    pub fn stop_listening(&self) {
        self.server.lock().expect("a sound lock").take();
    }

    /// Drops every packet that comes to it.
    pub fn fall_silent(&self) {
        let chain = "chain input { type filter hook input priority 0; policy drop; }";
        self.netns
            .nft(&format!("table inet silence {{ {chain}; }}"));
    }

    /// Undoes either.
    pub fn recover(&self) {
        let mut server = self.server.lock().expect("a sound lock");
        server.get_or_insert_with(|| self.host.listen(self.port));
        self.netns
            .nft("add table inet silence; delete table inet silence");
    }

    /// This pod as a ready endpoint.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(self.ips).port(self.port).node(&self.node)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
