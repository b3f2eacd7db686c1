//! The switch that a bed's machines are plugged into.

use std::sync::atomic::{AtomicU32, Ordering};

use super::address::Ips;
use super::host::Host;
use super::netns::Netns;
use super::plan;

pub struct Lan {
    /// Holds the switch, and is the nodes' default route. It forwards nothing.
    pub gateway: Host,
    ports: AtomicU32,
}

impl Lan {
    pub fn create() -> Self {
        let gateway = Host::new("gateway", Netns::create(), plan::GATEWAY);
        gateway.netns.add_bridge("switch");
        gateway.assign("switch", plan::GATEWAY, plan::LAN);
        // Without a route, IPv6 would answer with an error where IPv4 stays silent.
        gateway.netns.ip("route add blackhole ::/0");
        Self {
            gateway,
            ports: AtomicU32::new(0),
        }
    }

    /// Gives `netns` an `eth0` on the LAN, with a default route through `router`.
    pub fn plug(&self, name: &str, netns: Netns, ips: Ips, router: Ips) -> Host {
        let port = format!("port{}", self.ports.fetch_add(1, Ordering::Relaxed));
        let switch = &self.gateway.netns;
        switch.link(&port, &netns, "eth0");
        switch.ip(&format!("link set {port} master switch"));
        let host = Host::new(name, netns, ips);
        host.configure(plan::LAN, router);
        host.wait_for_link(plan::GATEWAY);
        host
    }
}
