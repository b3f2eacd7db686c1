//! Who has which addresses. Beds share no network, so all use the same.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::address::{Ips, Subnet};

/// Joins the gateway, the API server, the nodes and the outside clients.
pub const LAN: Subnet = subnet([192, 168, 7, 0], [0xfd00, 0x7], 8);
pub const GATEWAY: Ips = LAN.nth(1);
pub const API_SERVER: Ips = LAN.nth(2);

/// Node `n` has the `n`th 256 of these.
pub const PODS: Subnet = subnet([10, 244, 0, 0], [0xfd00, 0x244], 16);
pub const SERVICES: Subnet = subnet([10, 96, 0, 0], [0xfd00, 0x96], 16);

/// For external and load balancer IPs.
pub const PUBLIC: Subnet = subnet([203, 0, 113, 0], [0x2001, 0xdb8], 8);

/// For endpoints that need not answer, further ServiceCIDRs, and the like.
pub const SPARE: Subnet = subnet([10, 128, 0, 0], [0xfd00, 0x128], 20);

/// Where Services listen, unless a test says otherwise.
pub const SERVICE_PORT: u16 = 80;

/// Where pods listen.
pub const TARGET_PORT: u16 = 8080;

const fn subnet(v4: [u8; 4], v6: [u16; 2], host_bits: u8) -> Subnet {
    let base = Ips {
        v4: Ipv4Addr::from_octets(v4),
        v6: Ipv6Addr::new(v6[0], v6[1], 0, 0, 0, 0, 0, 0),
    };
    Subnet { base, host_bits }
}
