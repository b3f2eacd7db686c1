//! The sets that every table has, and the keys in them.

use std::time::Duration;

use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Selector::{
    Daddr, Dport, HeaderByte, L4proto, OriginalSaddr, Random, Saddr, Sport, TransportWord,
};
use sluice_proto::nftables::{
    Concat, Element, Fields, Mapping, Name, Selector, Set, Storage, Value,
};
use sluice_proto::packet::TCP_ACKSEQ;

use crate::routing::{Frontend, Hash, Policy, Target};

pub const FRONTEND: &[Selector] = &[Daddr, L4proto, Dport];
pub const TARGET: &[Selector] = &[Daddr, Dport];

/// How long the table stays ahead of other proxies without a renewal. It outlasts a restart.
pub const LEASE: Duration = Duration::from_secs(50);

/// How long a refused client is remembered.
pub const RECENT: Duration = Duration::from_secs(300);

/// For each reason and family. Anyone can make up sources.
pub const MOST_CLIENTS: u32 = 1024;

/// Why the table refuses or drops a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Refusal {
    NoEndpoint,
    UndefinedPort,
    LocalPolicy,
    SourceRange,
}

impl Refusal {
    pub const ALL: [Self; 4] = [
        Self::NoEndpoint,
        Self::UndefinedPort,
        Self::LocalPolicy,
        Self::SourceRange,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::NoEndpoint => "no-endpoint",
            Self::UndefinedPort => "undefined-port",
            Self::LocalPolicy => "local-policy",
            Self::SourceRange => "source-range",
        }
    }
}

/// One of the two copies of the slots, and of everything that draws from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Main,
    /// For outside clients, under `externalTrafficPolicy: Local`.
    Local,
}

impl Lane {
    pub const ALL: [Self; 2] = [Self::Main, Self::Local];

    /// The most slots that a frontend can have.
    pub fn capacity(self) -> u32 {
        match self {
            Self::Main => Policy::Cluster.capacity(),
            Self::Local => Policy::Local.capacity(),
        }
    }

    /// The sizes of the classes: `numgen` needs a constant modulus.
    pub fn classes(self) -> impl Iterator<Item = u32> {
        (0..=self.capacity().ilog2()).map(|power| 1 << power)
    }

    /// The smallest class that holds this many endpoints, or else the largest.
    pub fn class(self, endpoints: usize) -> Option<u32> {
        let endpoints = u32::try_from(endpoints).unwrap_or(u32::MAX);
        (endpoints > 0).then(|| endpoints.min(self.capacity()).next_power_of_two())
    }

    pub fn name(self, stem: &'static str) -> Name {
        match self {
            Self::Main => Name::fixed(stem),
            Self::Local => format!("local-{stem}").into(),
        }
    }

    pub fn class_name(self, stem: &'static str, class: u32) -> Name {
        format!("{}-{class}", self.name(stem)).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SetId {
    /// Every frontend that is served.
    Frontends,
    /// Frontends other than cluster IPs.
    External,
    /// External frontends under `externalTrafficPolicy: Local`.
    LocalOnly,
    /// Frontends with source ranges.
    Guarded,
    /// Frontends under a Local policy whose endpoints are all on other nodes.
    Elsewhere,
    /// The source ranges. `nft` 1.0.6 cannot list a protocol inside an interval.
    Allowed(Protocol),
    /// Frontend and index to endpoint.
    Slots(Lane),
    /// The frontends of one size class.
    Upto(Lane, u32),
    /// The frontends whose slots are the buckets of a hash.
    Hashed(Lane, Hash),
    /// Frontend to the chain that reads its pins.
    Pinned(Lane),
    /// Frontend to the chain that writes its pins.
    Pinning(Lane),
    ClusterIps,
    /// Every pair of equal bytes. A rule cannot compare two addresses, but it can look these up.
    EqualBytes,
    /// Holds each protocol for as long as an agent keeps the table up to date.
    Lease,
    /// The sources of connections that another proxy had the first turn at, and has translated.
    Offered,
    /// Has an element while another proxy is known to translate cluster IPs.
    OtherProxy,
    /// The addresses and ports of TCP segments that conntrack has just found invalid.
    Strays,
    /// Frontends whose failover is enabled or observes.
    Watched,
    /// Frontends whose failover is enabled.
    Failover,
    /// The acknowledgement numbers of resets that were kept from their clients. For an ICMP
    /// error, it is the sequence number that it quotes.
    Retried,
    /// The endpoints that have just answered a new connection or flow.
    Answering,
    /// Those endpoints, each with the clients that it has answered of late.
    Served,
    /// The endpoints of UDP flows that have just been logged.
    Sampled,
    /// A counter for each endpoint and frontend that has had a connection.
    Connections,
    /// A counter for each frontend that has refused. For an undefined port, it is for the cluster IP.
    Refused(Refusal),
    /// A counter for each recent client of those, with what it dialled.
    Clients(Refusal),
    /// One counter, for the connections and refusals whose own did not fit.
    Uncounted,
}

impl SetId {
    /// The kernel finds a set by walking them in order, so the busiest is first.
    pub fn all() -> impl Iterator<Item = Self> {
        let single = [
            Self::Frontends,
            Self::External,
            Self::LocalOnly,
            Self::Guarded,
            Self::Elsewhere,
            Self::ClusterIps,
            Self::EqualBytes,
            Self::Lease,
            Self::Offered,
            Self::OtherProxy,
            Self::Strays,
        ];
        let laned = Lane::ALL.into_iter().flat_map(|lane| {
            let classes = lane.classes().map(move |class| Self::Upto(lane, class));
            let hashed = Hash::ALL.map(|hash| Self::Hashed(lane, hash));
            classes
                .chain([Self::Pinned(lane), Self::Pinning(lane)])
                .chain(hashed)
        });
        let slots = Lane::ALL.map(Self::Slots).into_iter();
        let allowed = Protocol::ALL.map(Self::Allowed);
        let failover = [
            Self::Watched,
            Self::Failover,
            Self::Retried,
            Self::Answering,
            Self::Served,
            Self::Sampled,
        ];
        slots
            .chain(single)
            .chain(laned)
            .chain(allowed)
            .chain(failover)
            .chain(Self::counters())
            .chain(Refusal::ALL.map(Self::Clients))
    }

    /// The sets whose counters the agent adds up.
    pub fn counters() -> impl Iterator<Item = Self> {
        let refused = Refusal::ALL.map(Self::Refused);
        [Self::Connections, Self::Uncounted]
            .into_iter()
            .chain(refused)
    }

    /// Whether a plan says what its elements are. In the others they come with packets, or go with time.
    pub fn is_planned(self) -> bool {
        !matches!(
            self,
            Self::Lease
                | Self::Offered
                | Self::OtherProxy
                | Self::Strays
                | Self::Retried
                | Self::Answering
                | Self::Served
                | Self::Sampled
                | Self::Connections
                | Self::Refused(_)
                | Self::Clients(_)
                | Self::Uncounted
        )
    }

    pub fn set(self) -> Set {
        let plain = |name, key| Set {
            name,
            key,
            mapping: None,
            storage: Storage::Plain,
        };
        let dynamic = |name, key| Set {
            storage: Storage::Dynamic,
            ..plain(Name::fixed(name), key)
        };
        let verdicts = |name| Set {
            mapping: Some(Mapping::Verdict),
            ..plain(name, FRONTEND)
        };
        match self {
            Self::Frontends => plain(Name::fixed("frontends"), FRONTEND),
            Self::External => plain(Name::fixed("external"), FRONTEND),
            Self::LocalOnly => plain(Name::fixed("local-only"), FRONTEND),
            Self::Guarded => plain(Name::fixed("guarded"), FRONTEND),
            Self::Elsewhere => plain(Name::fixed("elsewhere"), FRONTEND),
            Self::Allowed(protocol) => Set {
                storage: Storage::Interval,
                ..plain(format!("allowed-{protocol}").into(), &[Daddr, Dport, Saddr])
            },
            // The modulus only gives the index its type.
            Self::Slots(lane) => Set {
                mapping: Some(Mapping::Data(TARGET)),
                ..plain(lane.name("slots"), &[Daddr, L4proto, Dport, Random(1)])
            },
            Self::Upto(lane, class) => plain(lane.class_name("upto", class), FRONTEND),
            Self::Hashed(lane, hash) => plain(lane.name(hash.name()), FRONTEND),
            Self::Pinned(lane) => verdicts(lane.name("pinned")),
            Self::Pinning(lane) => verdicts(lane.name("pinning")),
            Self::ClusterIps => plain(Name::fixed("cluster-ips"), &[Daddr]),
            // The offsets only give the bytes their type.
            Self::EqualBytes => plain(Name::fixed("equal-bytes"), &[HeaderByte(0), HeaderByte(0)]),
            Self::Lease => Set {
                storage: Storage::Timeout(LEASE),
                ..plain(Name::fixed("lease"), &[L4proto])
            },
            Self::Offered => dynamic("offered", &[Saddr, L4proto, Sport]),
            // The key is always 0.
            Self::OtherProxy => dynamic("other-proxy", &[Random(1)]),
            Self::Strays => dynamic("strays", &[Saddr, Sport, Daddr, Dport]),
            Self::Watched => plain(Name::fixed("watched"), FRONTEND),
            Self::Failover => plain(Name::fixed("failover"), FRONTEND),
            Self::Retried => dynamic("retried", &[TransportWord(TCP_ACKSEQ)]),
            Self::Answering => dynamic("answering", &[Saddr, L4proto, Sport]),
            Self::Served => dynamic("served", &[OriginalSaddr, Saddr, L4proto, Sport]),
            Self::Sampled => dynamic("sampled", TARGET),
            Self::Connections => dynamic(
                "counted-connections",
                &[Daddr, Dport, Daddr, L4proto, Dport],
            ),
            // A client chooses the port, and must not be able to fill the set with it.
            Self::Refused(Refusal::UndefinedPort) => dynamic("counted-undefined-port", &[Daddr]),
            Self::Refused(why) => Set {
                storage: Storage::Dynamic,
                ..plain(format!("counted-{}", why.name()).into(), FRONTEND)
            },
            Self::Clients(why) => Set {
                storage: Storage::Sized(MOST_CLIENTS),
                ..plain(
                    format!("clients-{}", why.name()).into(),
                    &[Daddr, L4proto, Dport, Saddr],
                )
            },
            // The key is always 0.
            Self::Uncounted => dynamic("uncounted", &[Random(1)]),
        }
    }
}

pub fn frontend_key(Frontend { ip, protocol, port }: Frontend) -> Concat {
    Concat::default().ip(ip).protocol(protocol).port(port)
}

pub fn read_frontend(family: Family, key: &Concat) -> Option<Frontend> {
    take_frontend(&mut key.fields(family))
}

pub fn take_frontend(fields: &mut Fields<'_>) -> Option<Frontend> {
    Some(Frontend {
        ip: fields.ip()?,
        protocol: fields.protocol()?,
        port: fields.port()?,
    })
}

pub fn target_key(Target { ip, port }: Target) -> Concat {
    Concat::default().ip(ip).port(port)
}

pub fn slot_element(frontend: Frontend, index: u32, target: Target) -> Element {
    let key = frontend_key(frontend).index(index);
    Element::mapping(key, Value::Data(target_key(target)))
}

pub fn read_target(family: Family, key: &Concat) -> Option<Target> {
    take_target(&mut key.fields(family))
}

pub fn take_target(fields: &mut Fields<'_>) -> Option<Target> {
    Some(Target {
        ip: fields.ip()?,
        port: fields.port()?,
    })
}
