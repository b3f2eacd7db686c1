//! When kube-proxy last committed, beside when the cluster last gave it cause to.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;
use sluice_proto::nftables::Change;

use super::rules;

/// Both proxies hear of a change from the API server, and either may be the first to write it.
const LEAD: Duration = Duration::from_secs(2);

/// Shared by the threads that commit, that hear other programs' commits, and that judge.
#[derive(Debug, Default)]
pub struct Activity(Mutex<Record>);

impl Activity {
    /// Takes in another program's change to any table.
    pub fn hear(&self, change: Change<'_>) {
        if rules::is_sync(change) {
            let mut record = self.0.lock().unwrap();
            record.note_commit(change.family, Instant::now());
        }
    }

    pub fn cluster_changed(&self, family: Family, at: Instant) {
        self.0.lock().unwrap().note_change(family, at);
    }

    pub fn record(&self) -> Record {
        *self.0.lock().unwrap()
    }
}

/// All since this agent became the node's writer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Record {
    last_commits: [Option<Instant>; Family::ALL.len()],
    last_changes: [Option<Instant>; Family::ALL.len()],
    /// The first change since kube-proxy's last commit.
    pub unfollowed_since: Option<Instant>,
}

impl Record {
    pub fn note_commit(&mut self, family: Family, at: Instant) {
        self.last_commits[family as usize] = Some(at);
        self.unfollowed_since = None;
    }

    pub fn note_change(&mut self, family: Family, at: Instant) {
        self.last_changes[family as usize] = Some(at);
        self.unfollowed_since.get_or_insert(at);
    }

    pub fn last_commit(&self) -> Option<Instant> {
        self.last_commits.into_iter().flatten().max()
    }

    pub fn has_committed(&self, family: Family) -> bool {
        self.last_commits[family as usize].is_some()
    }

    /// Whether the cluster has changed in this family since kube-proxy last wrote there.
    pub fn is_behind(&self, family: Family) -> bool {
        let commit = self.last_commits[family as usize];
        let change = self.last_changes[family as usize];
        change.is_some_and(|change| commit.is_none_or(|commit| change > commit + LEAD))
    }
}
