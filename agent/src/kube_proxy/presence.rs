//! Looks for kube-proxy's process and its ports. What another user could fake does not count.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::net::{TcpNetEntries, TcpNetEntry};
use procfs::process::{FDTarget, Process, Status};
use procfs::{FromBufReadSI, FromRead};

use crate::config::Config;
use crate::kernel::lock::is_trusted;

pub const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

pub fn is_visible(config: &Config) -> io::Result<bool> {
    let configured = [config.healthz_address, config.metrics_address];
    let mut ports = vec![HEALTH_PORT, METRICS_PORT];
    ports.extend(configured.iter().flatten().map(|address| address.port()));
    Ok(listens_on(&ports)? || has_process()?)
}

/// Whether another process of a trusted user listens on one of these TCP ports.
pub fn listens_on(ports: &[u16]) -> io::Result<bool> {
    let mut listeners = trusted_listeners()?;
    listeners.retain(|listener| ports.contains(&listener.local_address.port()));
    if listeners.is_empty() {
        return Ok(false);
    }
    let descriptors = Process::myself().and_then(|process| process.fd());
    for descriptor in descriptors.map_err(io::Error::other)?.flatten() {
        if let FDTarget::Socket(own) = descriptor.target {
            listeners.retain(|listener| listener.inode != own);
        }
    }
    Ok(!listeners.is_empty())
}

/// The TCP ports on which trusted users listen.
pub fn listening_ports() -> io::Result<Vec<u16>> {
    let listeners = trusted_listeners()?.into_iter();
    Ok(listeners.map(|it| it.local_address.port()).collect())
}

fn trusted_listeners() -> io::Result<Vec<TcpNetEntry>> {
    let mut listeners = [listeners("/proc/net/tcp")?, listeners("/proc/net/tcp6")?].concat();
    listeners.retain(|listener| is_trusted(listener.uid));
    Ok(listeners)
}

/// The kernel lists listeners first. The rest can take seconds to read on a busy node.
fn listeners(path: &str) -> io::Result<Vec<TcpNetEntry>> {
    let file = match File::open(path) {
        // A kernel without IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?,
    };
    let mut start = String::new();
    for line in BufReader::new(file).lines() {
        let line = line?;
        // The heading of the column of states, or the state `LISTEN`.
        if !matches!(line.split_whitespace().nth(3), Some("st" | "0A")) {
            break;
        }
        start.push_str(&line);
        start.push('\n');
    }
    let entries = TcpNetEntries::from_buf_read(start.as_bytes(), procfs::current_system_info());
    Ok(entries.map_err(io::Error::other)?.0)
}

fn has_process() -> io::Result<bool> {
    // Each network namespace has files of its own there. Reading `ns/net` would take a capability.
    let namespace = |process: &Path| fs::metadata(process.join("net/dev")).map(|file| file.ino());
    let ours = namespace(Path::new("/proc/self"))?;
    let is_kube_proxy = |process: PathBuf| {
        fs::read(process.join("comm")).is_ok_and(|name| name == b"kube-proxy\n")
            && real_user(&process).is_some_and(is_trusted)
            && namespace(&process).is_ok_and(|theirs| theirs == ours)
    };
    let entries = fs::read_dir("/proc")?.flatten();
    Ok(entries.map(|entry| entry.path()).any(is_kube_proxy))
}

/// Not the owner of its files, which any process can turn into root.
fn real_user(process: &Path) -> Option<u32> {
    let status = Status::from_file(process.join("status")).ok()?;
    Some(status.ruid)
}
