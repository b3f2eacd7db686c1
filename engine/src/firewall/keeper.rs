//! When each of Sluice's chains is added, put right and removed.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use sluice_proto::iptables::{Edit, Table};
use sluice_proto::nftables::Name;

use super::{Opening, removal};

/// `ufw reload` accepts everything for a moment. A chain stays through that.
const GRACE: Duration = Duration::from_secs(10);

/// For one family.
#[derive(Debug, Default)]
pub struct Keeper {
    needless_since: HashMap<Name, Instant>,
}

impl Keeper {
    /// Without a `mark`, the mode opens nothing. While the health check `ports` are unknown,
    /// an earlier run's stay open.
    pub fn plan(
        &mut self,
        table: &Table,
        mark: Option<u32>,
        ports: Option<&BTreeSet<u16>>,
        now: Instant,
    ) -> Vec<Edit> {
        let Some(mark) = mark else {
            return removal(table);
        };
        let mut edits = self.keep(&Opening::forward(mark), table, now);
        if let Some(ports) = ports {
            edits.extend(self.keep(&Opening::health_checks(ports), table, now));
        }
        edits
    }

    fn keep(&mut self, opening: &Opening, table: &Table, now: Instant) -> Vec<Edit> {
        if opening.is_needed(table) {
            self.needless_since.remove(&opening.chain);
            return opening.add_to(table);
        }
        let since = self.needless_since.entry(opening.chain.clone());
        let is_recent = now - *since.or_insert(now) < GRACE;
        match is_recent && table.contains_key(&opening.chain) {
            true => opening.add_to(table),
            false => opening.remove_from(table),
        }
    }
}
