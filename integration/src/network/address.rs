//! Addresses come in pairs, so that every test covers both families.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The family's name in nftables.
    pub fn nft(self) -> &'static str {
        match self {
            Self::V4 => "ip",
            Self::V6 => "ip6",
        }
    }
}

/// The family's name in Kubernetes.
impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// One address of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ips {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Ips {
    pub const LOOPBACK: Self = Self {
        v4: Ipv4Addr::LOCALHOST,
        v6: Ipv6Addr::LOCALHOST,
    };

    pub fn get(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::BOTH.map(|family| self.get(family))
    }

    /// The subnets that hold these addresses alone.
    pub const fn alone(self) -> Subnet {
        Subnet {
            base: self,
            host_bits: 0,
        }
    }
}

/// One CIDR of each family, of the same size.
#[derive(Clone, Copy, Debug)]
pub struct Subnet {
    pub base: Ips,
    pub host_bits: u8,
}

impl Subnet {
    pub const fn nth(self, n: u32) -> Ips {
        assert!(n >> self.host_bits == 0, "the subnet is full");
        Ips {
            v4: Ipv4Addr::from_bits(self.base.v4.to_bits() + n),
            v6: Ipv6Addr::from_bits(self.base.v6.to_bits() + n as u128),
        }
    }

    /// The `n`th of the smaller subnets that this one divides into.
    pub const fn part(self, n: u32, host_bits: u8) -> Self {
        Self {
            base: self.nth(n << host_bits),
            host_bits,
        }
    }

    pub fn prefix_length(self, family: Family) -> u8 {
        match family {
            Family::V4 => 32 - self.host_bits,
            Family::V6 => 128 - self.host_bits,
        }
    }

    pub fn cidr(self, family: Family) -> String {
        format!("{}/{}", self.base.get(family), self.prefix_length(family))
    }

    pub fn cidrs(self) -> [String; 2] {
        Family::BOTH.map(|family| self.cidr(family))
    }
}

/// Both CIDRs, as Kubernetes' flags take them.
impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cidrs().join(","))
    }
}
