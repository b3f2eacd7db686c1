//! The switch that a bed's machines are plugged into.

use std::sync::atomic::{AtomicU32, Ordering};

use super::{Host, Ips, Netns, plan};

pub struct Lan {
    /// Holds the switch, and is the nodes' default route. It forwards nothing.
    pub gateway: Host,
    ports: AtomicU32,
}

impl Lan {
    pub fn create() -> Self {
        let gateway = Host::new("gateway", Netns::create(), plan::GATEWAY);
        add_bridge(&gateway.netns, "switch");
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

/// The address is fixed, because a bridge would otherwise change it as ports come and go.
pub(super) fn add_bridge(netns: &Netns, name: &str) {
    netns.ip(&format!(
        "link add {name} address 02:00:00:00:00:01 up type bridge mcast_snooping 0"
    ));
}
