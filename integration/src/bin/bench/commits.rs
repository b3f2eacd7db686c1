//! When a proxy's work reached the kernel, by the kernel's own word.

use std::io::{ErrorKind, Read};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sluice_integration::network::{Netns, is_change};
use sluice_proto::netlink::{Body, messages};
use sluice_proto::nftables::{NOTIFICATIONS, Notification};
use socket2::Socket;

use crate::netlink;

pub struct Commit {
    /// When the notification that closes the commit arrived.
    pub at: Instant,
    /// How many elements, rules, chains and the like it added or deleted.
    pub objects: u32,
    notifications: Vec<u8>,
}

/// Hears the notifications of nf_tables, which `iptables-nft` causes too.
pub struct Commits {
    heard: Receiver<Commit>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Commits {
    pub fn listen(netns: &Netns) -> Self {
        let socket = netlink::open(netns, 1 << (NOTIFICATIONS - 1));
        let timeout = socket.set_read_timeout(Some(Duration::from_millis(100)));
        timeout.expect("set a timeout");
        let ((sender, heard), stop) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let stopped = stop.clone();
        Self {
            thread: Some(thread::spawn(move || hear(&socket, &sender, &stopped))),
            heard,
            stop,
        }
    }

    /// Waits for the commit that brings in an address. kube-proxy makes others around it.
    pub fn wait_for(&self, address: Ipv4Addr) -> Commit {
        loop {
            let commit = self.heard.recv_timeout(Duration::from_secs(600));
            let commit = commit.expect("a commit; `iptables-legacy` announces none");
            if commit
                .notifications
                .array_windows()
                .any(|bytes| *bytes == address.octets())
            {
                return commit;
            }
        }
    }
}

impl Drop for Commits {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn hear(mut socket: &Socket, commits: &Sender<Commit>, stop: &AtomicBool) {
    let (mut buffer, mut notifications, mut objects) = (vec![0; 64 << 10], Vec::new(), 0);
    let mut changed = false;
    while !stop.load(Ordering::Relaxed) {
        let length = match socket.read(&mut buffer) {
            Ok(length) => length,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                continue;
            }
            Err(error) => panic!("lost notifications; root would get a larger buffer: {error}"),
        };
        let at = Instant::now();
        notifications.extend(&buffer[..length]);
        changed |= is_change(&buffer[..length]);
        for message in messages(&buffer[..length]) {
            let Body::Data(data) = message.expect("a whole notification").body else {
                continue;
            };
            match Notification::read(data).expect("a known notification") {
                // A renewal of the lease.
                Some(Notification::Committed { .. }) if !changed => {
                    objects = 0;
                    notifications.clear();
                }
                Some(Notification::Committed { .. }) => {
                    changed = false;
                    let commit = Commit {
                        at,
                        objects: std::mem::take(&mut objects),
                        notifications: std::mem::take(&mut notifications),
                    };
                    commits.send(commit).expect("the receiver outlives this");
                }
                _ => objects += 1,
            }
        }
    }
}

/// When the last commit during `work` was made, at most half a millisecond late.
///
/// This asks for the generation, because a listener would slow a large load down.
pub fn last_during(netns: &Netns, work: impl FnOnce()) -> Instant {
    let socket = netlink::open(netns, 0);
    let mut known = netlink::generation(&socket);
    let (working, ended) = mpsc::channel::<()>();
    let poller = thread::spawn(move || {
        let (mut last, mut over) = (None, false);
        while !over {
            let waited = ended.recv_timeout(Duration::from_micros(500));
            over = waited == Err(mpsc::RecvTimeoutError::Disconnected);
            let generation = netlink::generation(&socket);
            if generation != known {
                (known, last) = (generation, Some(Instant::now()));
            }
        }
        last
    });
    work();
    drop(working);
    poller.join().ok().flatten().expect("a commit")
}
