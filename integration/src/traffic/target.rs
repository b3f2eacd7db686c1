//! What probes are aimed at.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, vec};

use crate::network::{Family, Ips};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];
}

/// The protocol's name in Kubernetes.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl Target {
    pub fn family(self) -> Family {
        Family::of(self.address.ip())
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.protocol, self.address)
    }
}

/// Targets that should all behave alike: at first one port, in each family and protocol.
///
/// It is never empty, so an assertion about all of its targets always checks something.
#[derive(Clone, Debug)]
pub struct Frontend(Vec<Target>);

impl Frontend {
    #[track_caller]
    pub fn new(ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Self {
        let addresses = ips.into_iter().map(|ip| SocketAddr::new(ip, port));
        Self::of(
            addresses
                .flat_map(|address| Protocol::ALL.map(|protocol| Target { protocol, address })),
        )
    }

    #[track_caller]
    fn of(targets: impl Iterator<Item = Target>) -> Self {
        let targets: Vec<_> = targets.collect();
        assert!(!targets.is_empty(), "a frontend without targets");
        Self(targets)
    }

    #[track_caller]
    pub fn family(&self, family: Family) -> Self {
        Self::of(self.into_iter().filter(|target| target.family() == family))
    }

    #[track_caller]
    pub fn protocol(&self, protocol: Protocol) -> Self {
        Self::of(
            self.into_iter()
                .filter(|target| target.protocol == protocol),
        )
    }

    /// The same addresses with another port.
    pub fn port(&self, port: u16) -> Self {
        Self::of(self.into_iter().map(|mut target| {
            target.address.set_port(port);
            target
        }))
    }

    /// The targets of both.
    pub fn and(&self, other: &Self) -> Self {
        Self::of(self.into_iter().chain(other))
    }

    #[track_caller]
    pub fn target(&self, family: Family, protocol: Protocol) -> Target {
        self.family(family).protocol(protocol).0[0]
    }
}

impl Ips {
    pub fn port(self, port: u16) -> Frontend {
        Frontend::new(self.both(), port)
    }
}

impl From<Target> for Frontend {
    fn from(target: Target) -> Self {
        Self(vec![target])
    }
}

impl IntoIterator for &Frontend {
    type Item = Target;
    type IntoIter = vec::IntoIter<Target>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.clone().into_iter()
    }
}
