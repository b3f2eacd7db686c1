//! Shares out the process's descriptors, so that neither Services nor clients can take them all.

use std::io;
use std::sync::Mutex;

use rustix::process::{Resource, getrlimit};

/// For all that has no share: the API server, netlink, files, the probe socket, the fixed ports,
/// and the admin API's 16 followers of flows and 16 refused clients. An idle agent has about 35.
const RESERVE: usize = 128;
/// Bounds the memory of the relay for NodePorts on localhost.
const MOST_RELAYED: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct Shares {
    limit: usize,
    /// To the metrics port and all health checks.
    pub connections: usize,
    pub admin_connections: usize,
    /// For every [`Use`] together.
    services: usize,
}

impl Shares {
    /// The limit can be changed from outside, so it is read each time.
    pub fn now() -> Self {
        let limit = getrlimit(Resource::Nofile).current;
        let limit = limit.and_then(|limit| usize::try_from(limit).ok());
        Self::of(limit.unwrap_or(usize::MAX))
    }

    fn of(limit: usize) -> Self {
        let spare = limit.saturating_sub(RESERVE);
        let connections = (spare / 4).clamp(8, 512);
        let admin_connections = (spare / 8).clamp(8, 128);
        Self {
            limit,
            connections,
            admin_connections,
            services: spare.saturating_sub(connections + admin_connections),
        }
    }

    /// Localhost gets at most half, so that it cannot shut a load balancer's health check out.
    fn most(&self, kind: Use) -> usize {
        match kind {
            Use::CheckPort => self.services,
            Use::LocalhostPort => self.services / 4,
            Use::LocalhostConnection => (self.services / 8).min(MOST_RELAYED),
            Use::Probe => self.services / 8,
        }
    }

    /// How many of a kind may be open, given what the other kinds hold.
    fn room(&self, kind: Use, open: Counts) -> usize {
        let others = Use::ALL.into_iter().filter(|&other| other != kind);
        let held: usize = others.map(|of| open[of as usize] * of.descriptors()).sum();
        let left = self.services.saturating_sub(held) / kind.descriptors();
        left.min(self.most(kind))
    }
}

/// What a Service takes descriptors for. A health check port counts once for each family, and a
/// NodePort on localhost once for each address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    CheckPort,
    LocalhostPort,
    LocalhostConnection,
    /// One of failover's.
    Probe,
}

type Counts = [usize; Use::ALL.len()];

impl Use {
    const ALL: [Self; 4] = [
        Self::CheckPort,
        Self::LocalhostPort,
        Self::LocalhostConnection,
        Self::Probe,
    ];

    fn descriptors(self) -> usize {
        match self {
            Self::CheckPort | Self::LocalhostPort | Self::Probe => 1,
            Self::LocalhostConnection => 2,
        }
    }

    fn plural(self) -> &'static str {
        match self {
            Self::CheckPort => "health check ports",
            Self::LocalhostPort => "NodePorts on localhost",
            Self::LocalhostConnection => "connections to NodePorts on localhost",
            Self::Probe => "probes",
        }
    }
}

/// What is open on behalf of Services. Like the limit, it belongs to the process.
static OPEN: Mutex<Counts> = Mutex::new([0; Use::ALL.len()]);

/// The right to the descriptors of one port, connection or probe, until it is dropped.
pub struct Place(Use);

pub fn take(kind: Use) -> io::Result<Place> {
    let shares = Shares::now();
    let mut open = OPEN.lock().unwrap();
    let room = shares.room(kind, *open);
    if open[kind as usize] < room {
        open[kind as usize] += 1;
        return Ok(Place(kind));
    }
    let plural = kind.plural();
    Err(io::Error::other(match (kind, room) {
        (Use::LocalhostConnection, MOST_RELAYED) => {
            format!("the agent relays at most {room} {plural}")
        }
        _ => format!(
            "the limit of {} open files leaves room for only {room} {plural}: raise the \
             agent's hard limit (LimitNOFILE of the container runtime)",
            shares.limit
        ),
    }))
}

pub fn is_half_free(kind: Use) -> bool {
    let open = *OPEN.lock().unwrap();
    open[kind as usize] <= Shares::now().room(kind, open) / 2
}

impl Drop for Place {
    fn drop(&mut self) {
        OPEN.lock().unwrap()[self.0 as usize] -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_leave_the_reserve_alone() {
        for (limit, expected) in [
            (100, (8, 8, 0)),
            (512, (96, 48, 240)),
            (1024, (224, 112, 560)),
            (65_536, (512, 128, 64_768)),
        ] {
            let s = Shares::of(limit);
            let shares = (s.connections, s.admin_connections, s.services);
            assert_eq!(shares, expected, "a limit of {limit}");
        }
    }

    #[test]
    fn localhost_leaves_half_to_health_checks_and_takes_only_what_is_free() {
        for (limit, open, expected) in [
            (1024, [0, 0, 0, 0], [560, 140, 70, 70]),
            (1024, [0, 140, 70, 0], [280, 140, 70, 70]),
            (1024, [550, 4, 0, 0], [556, 10, 3, 6]),
            (65_536, [0, 0, 0, 0], [64_768, 16_192, 1024, 8096]),
        ] {
            let room = Use::ALL.map(|kind| Shares::of(limit).room(kind, open));
            assert_eq!(room, expected, "{open:?} under a limit of {limit}");
        }
    }
}
