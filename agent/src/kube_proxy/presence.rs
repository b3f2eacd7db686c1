//! Looks for kube-proxy's process and its ports. What another user could fake does not count.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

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
    let mut listeners = listeners("/proc/net/tcp")?;
    listeners.extend(self::listeners("/proc/net/tcp6")?);
    listeners.retain(|listener| ports.contains(&listener.port) && is_trusted(listener.user));
    if listeners.is_empty() {
        return Ok(false);
    }
    let descriptors = fs::read_dir("/proc/self/fd")?.flatten();
    let own: HashSet<PathBuf> = descriptors
        .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
        .collect();
    let is_own =
        |listener: &Listener| own.contains(Path::new(&format!("socket:[{}]", listener.inode)));
    Ok(!listeners.iter().all(is_own))
}

#[derive(Debug, PartialEq)]
struct Listener {
    port: u16,
    user: u32,
    inode: u64,
}

/// The kernel lists listeners first. The rest can take seconds to read on a busy node.
fn listeners(path: &str) -> io::Result<Vec<Listener>> {
    let file = match File::open(path) {
        // A kernel without IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?,
    };
    let mut listeners = Vec::new();
    for line in BufReader::new(file).lines().skip(1) {
        match read_listener(&line?) {
            Some(listener) => listeners.push(listener),
            None => break,
        }
    }
    Ok(listeners)
}

fn read_listener(line: &str) -> Option<Listener> {
    const LISTEN: &str = "0A";
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, LISTEN, _, _, _, user, _, inode, ..] = fields[..] else {
        return None;
    };
    let (_, port) = local.split_once(':')?;
    Some(Listener {
        port: u16::from_str_radix(port, 16).ok()?,
        user: user.parse().ok()?,
        inode: inode.parse().ok()?,
    })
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
    let status = fs::read_to_string(process.join("status")).ok()?;
    let users = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    users.split_whitespace().next()?.parse().ok()
}
