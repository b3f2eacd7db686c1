//! Shares out the process's descriptors, so that neither Services nor clients can take them all.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};

/// For all that has no share: the API server, netlink, files, the probe socket, the fixed ports,
/// and the admin API's 16 followers of flows and 16 refused clients. An idle agent has about 35.
const RESERVE: usize = 128;

#[derive(Debug, PartialEq, Eq)]
pub struct Shares {
    limit: usize,
    /// To the metrics port and all health checks.
    pub connections: usize,
    pub admin_connections: usize,
    /// A Service's health check has one for each address.
    check_ports: usize,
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
            check_ports: spare.saturating_sub(connections + admin_connections),
        }
    }
}

/// Counts the health check ports that are open.
#[derive(Clone, Default)]
pub struct CheckPorts(Arc<AtomicUsize>);

/// The right to one descriptor, until it is dropped.
pub struct CheckPort(CheckPorts);

impl CheckPorts {
    pub fn take(&self) -> io::Result<CheckPort> {
        let Shares {
            limit, check_ports, ..
        } = Shares::now();
        let open = self.0.fetch_add(1, Ordering::Relaxed);
        let port = CheckPort(self.clone());
        if open >= check_ports {
            return Err(io::Error::other(format!(
                "the limit of {limit} open files leaves room for only {check_ports} health check \
                 ports: raise the agent's hard limit (LimitNOFILE of the container runtime)"
            )));
        }
        Ok(port)
    }
}

impl Drop for CheckPort {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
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
            let shares = (s.connections, s.admin_connections, s.check_ports);
            assert_eq!(shares, expected, "a limit of {limit}");
        }
    }
}
