//! The switch that a bed's machines are plugged into.

use super::address::Ips;
use super::host::Host;
use super::netns::Netns;
use super::plan;

pub struct Lan {
    /// Holds the switch, and is the nodes' default route. It forwards nothing.
    pub gateway: Host,
}

impl Lan {
    pub fn create() -> Self {
        let gateway = Host::new("gateway", Netns::create(), plan::GATEWAY);
        gateway.netns.add_bridge("switch");
        gateway.assign("switch", plan::GATEWAY, plan::LAN);
        // Without a route, IPv6 would answer with an error where IPv4 stays silent.
        gateway.netns.ip("route add blackhole ::/0");
        Self { gateway }
    }

    /// Gives `netns` an `eth0` on the LAN, with a default route through `router`.
    pub fn plug(&self, name: &str, netns: Netns, ips: Ips, router: Ips) -> Host {
        let port = port_of(ips);
        let switch = &self.gateway.netns;
        switch.link(&port, &netns, "eth0");
        switch.ip(&format!("link set {port} master switch"));
        let host = Host::new(name, netns, ips);
        host.configure(plan::LAN, router);
        host.wait_for_link(plan::GATEWAY);
        host
    }

    /// No packet passes between it and the others. Its own link and routes stay up.
    pub fn cut_off(&self, host: &Host) {
        self.gateway
            .netns
            .ip(&format!("link set {} nomaster", port_of(host.ips)));
    }

    pub fn reconnect(&self, host: &Host) {
        self.gateway
            .netns
            .ip(&format!("link set {} master switch", port_of(host.ips)));
    }
}

fn port_of(ips: Ips) -> String {
    format!("port{:x}", ips.v4.to_bits())
}
