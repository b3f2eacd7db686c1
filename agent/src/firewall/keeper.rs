//! The thread `firewall`. It looks whenever the table `filter` or a health check port changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sluice_engine::firewall::Keeper;
use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::routing::ObjectName;
use sluice_engine::sync::CheckUpdate;
use sluice_proto::iptables::FILTER;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::Change;
use tracing::info;

use crate::config::Config;
use crate::kernel::{self, Socket};
use crate::observe::Observer;
use crate::preflight::Firewalls;
use crate::process::spawn_vital;

/// Nothing tells of a change to the legacy back end, and notifications can be lost.
const PERIOD: Duration = Duration::from_secs(5);

/// A look at a large ruleset is followed by a pause this many times as long, up to [`PERIOD`].
const PAUSE: u32 = 20;

type Ports = HashMap<(ObjectName, Family), u16>;

#[derive(Clone)]
pub struct Firewall {
    wake: SyncSender<()>,
    /// Held while the thread looks and writes.
    may_write: Arc<Mutex<bool>>,
    /// `None` until the first lists have been applied.
    ports: Arc<Mutex<Option<Ports>>>,
}

impl Firewall {
    pub fn start(config: Arc<Config>, observer: &Observer) -> anyhow::Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let firewall = Self {
            wake,
            may_write: Arc::default(),
            ports: Arc::default(),
        };
        let mut worker = Worker {
            firewall: firewall.clone(),
            socket: Socket::open()?,
            keepers: Default::default(),
            findings: Problems::new(&observer.board, ProblemKind::Preflight),
            failures: Problems::new(&observer.board, ProblemKind::Kernel),
        };
        spawn_vital("firewall", move || {
            loop {
                // Woken or not, it is time.
                let _ = woken.recv_timeout(PERIOD);
                let began = Instant::now();
                worker.turn(&config);
                std::thread::sleep(PERIOD.min(began.elapsed() * PAUSE));
            }
        })?;
        Ok(firewall)
    }

    /// Only the node's one writer may. Once this has returned with `false`, no write is under way.
    pub fn set_may_write(&self, may_write: bool) {
        *self.may_write.lock().unwrap() = may_write;
        self.wake();
    }

    /// Takes in another program's change to any table.
    pub fn hear(&self, change: Change<'_>) {
        if change.table == FILTER.as_bytes() {
            self.wake();
        }
    }

    pub fn update_checks(&self, updates: &[CheckUpdate]) {
        let mut ports = self.ports.lock().unwrap();
        let mut has_changed = ports.is_none();
        let ports = ports.get_or_insert_default();
        for update in updates {
            if let CheckUpdate::Service(name, family, check) = update {
                let key = (name.clone(), *family);
                let new = check.map(|check| check.port);
                let old = match new {
                    Some(port) => ports.insert(key, port),
                    None => ports.remove(&key),
                };
                has_changed |= old != new;
            }
        }
        if has_changed {
            self.wake();
        }
    }

    fn wake(&self) {
        // A full channel wakes it just as well.
        let _ = self.wake.try_send(());
    }

    fn ports(&self, family: Family) -> Option<BTreeSet<u16>> {
        let ports = self.ports.lock().unwrap();
        let of_family = ports.as_ref()?.iter().filter(|((_, of), _)| *of == family);
        Some(of_family.map(|(_, port)| *port).collect())
    }
}

struct Worker {
    firewall: Firewall,
    socket: Socket,
    keepers: [Keeper; Family::ALL.len()],
    findings: Problems<Family>,
    failures: Problems<Family>,
}

impl Worker {
    fn turn(&mut self, config: &Config) {
        let may_write = self.firewall.may_write.clone();
        let may_write = may_write.lock().unwrap();
        if !*may_write {
            return;
        }
        for family in kernel::families() {
            // An edit is rejected if the firewall has changed since it was read.
            let outcome = self.keep(config, family);
            let outcome = outcome.or_else(|_| self.keep(config, family));
            let failure = outcome.err().map(|error| {
                let cause = describe(&*error);
                format!("cannot keep Service traffic passing {family}tables: {cause}")
            });
            self.failures.set(&family, failure);
        }
    }

    fn keep(&mut self, config: &Config, family: Family) -> anyhow::Result<()> {
        let ports = self.firewall.ports(family);
        let found = Firewalls::read(&mut self.socket, config, family)?;
        let keeper = &mut self.keepers[family as usize];
        let edits = keeper.plan(&found.filter, found.mark(), ports.as_ref(), Instant::now());
        let obstacles = found.obstacles(&ports.unwrap_or_default());
        self.findings
            .set(&family, obstacles.iter().map(ToString::to_string));
        if !edits.is_empty() {
            self.socket.edit_filter(family, &found.filter, &edits)?;
            info!("updated Sluice's chains in the table {family} {FILTER}");
        }
        Ok(())
    }
}
