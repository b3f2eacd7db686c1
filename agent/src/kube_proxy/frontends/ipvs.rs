//! The virtual servers in `/proc/net/ip_vs`.

use std::net::{IpAddr, Ipv4Addr};

use itertools::Itertools;
use sluice_engine::routing::Frontend;
use sluice_proto::netlink::Protocol;

/// Those that have a real server, which is listed on the next line.
pub fn frontends(listing: &str) -> impl Iterator<Item = Frontend> {
    let pairs = listing.lines().tuple_windows();
    let served = pairs.filter(|(_, next)| next.trim_start().starts_with("->"));
    served.filter_map(|(line, _)| virtual_server(line))
}

fn virtual_server(line: &str) -> Option<Frontend> {
    let (name, address) = line.split_whitespace().next_tuple()?;
    let is_named = |protocol: &Protocol| name.eq_ignore_ascii_case(&protocol.to_string());
    let (ip, port) = address.rsplit_once(':')?;
    let ip = match ip.strip_prefix('[') {
        Some(ip) => IpAddr::V6(ip.strip_suffix(']')?.parse().ok()?),
        None => Ipv4Addr::from(u32::from_str_radix(ip, 16).ok()?).into(),
    };
    Some(Frontend {
        ip,
        protocol: Protocol::ALL.into_iter().find(is_named)?,
        port: u16::from_str_radix(port, 16).ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_virtual_server_counts_if_it_has_a_real_server() {
        let listing = "\
IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A600001:01BB rr
  -> AC120002:192B      Masq    1      3          0
  -> AC120003:192B      Masq    1      0          0
TCP  0A600002:0050 rr
FWM  00000001 rr
  -> AC120002:0050      Masq    1      0          0
UDP  [fd00:0096:0000:0000:0000:0000:0000:000a]:0035 rr persistent 10800 FFFFFFFF
  -> [fd00:0244:0000:0000:0000:0000:0000:0002]:0035      Masq    1      0          0
";
        let found = frontends(listing).join(" ");
        assert_eq!(found, "10.96.0.1:443/tcp [fd00:96::a]:53/udp");
    }
}
