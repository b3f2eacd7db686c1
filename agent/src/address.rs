//! IP addresses and CIDRs as Kubernetes spells them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// Parses an address as Kubernetes does: leading zeros are decimal, and an
/// IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_literal(text).map(|ip| ip.to_canonical())
}

/// Parses a CIDR as Kubernetes does, and masks its host bits off.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (ip, length) = text.split_once('/')?;
    let (ip, length) = (parse_literal(ip)?, decimal(length)?);
    let net = match (ip, ip.to_canonical()) {
        (IpAddr::V6(_), mapped @ IpAddr::V4(_)) if length >= 96 => IpNet::new(mapped, length - 96),
        _ => IpNet::new(ip, length),
    };
    Some(net.ok()?.trunc())
}

fn parse_literal(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| parse_padded(text))
}

/// The standard parser refuses leading zeros, which the API server lets through.
fn parse_padded(text: &str) -> Option<IpAddr> {
    match text.rsplit_once(':') {
        None => dotted(text).map(IpAddr::V4),
        Some((head, tail)) => {
            let ip: Ipv6Addr = format!("{head}:{}", dotted(tail)?).parse().ok()?;
            Some(ip.into())
        }
    }
}

fn dotted(text: &str) -> Option<Ipv4Addr> {
    let octets: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

/// Unlike `str::parse`, refuses a sign.
fn decimal(text: &str) -> Option<u8> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_kubernetes_reads_them() {
        for (text, expected) in [
            ("10.1.2.3", Some("10.1.2.3")),
            ("010.001.002.003", Some("10.1.2.3")),
            ("::ffff:10.1.2.3", Some("10.1.2.3")),
            ("::ffff:010.1.2.3", Some("10.1.2.3")),
            ("FD00:0::0001", Some("fd00::1")),
            ("10.1.2.256", None),
            ("10.1.2.+3", None),
            ("10.1.2", None),
            ("fe80::1%eth0", None),
            ("", None),
        ] {
            let parsed = parse_ip(text).map(|ip| ip.to_string());
            assert_eq!(parsed.as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn cidrs_lose_their_host_bits() {
        for (text, expected) in [
            ("10.1.2.3/16", Some("10.1.0.0/16")),
            ("010.1.2.3/08", Some("10.0.0.0/8")),
            ("::ffff:10.1.2.3/112", Some("10.1.0.0/16")),
            ("fd00::1/64", Some("fd00::/64")),
            ("10.1.2.3/33", None),
            ("10.1.2.3", None),
        ] {
            let parsed = parse_cidr(text).map(|net| net.to_string());
            assert_eq!(parsed.as_deref(), expected, "{text}");
        }
    }
}
