//! All that the engine asks of the kernel, and how the kernel can fail.

#[cfg(any(test, feature = "fake"))]
pub mod fake;

use std::collections::HashSet;
use std::fmt;
use std::time::Instant;

use rustix::io::Errno;
use sluice_proto::conntrack::{Filter, Flow};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Name, Operation};

use crate::routing::Frontend;
use crate::table::{Damage, Found, Scope, Unit};

/// Why a read failed. The engine only reports it, and tries again.
pub type ReadError = Box<dyn std::error::Error + Send + Sync>;

/// Sluice's tables in nf_tables. What does not exist reads as empty.
pub trait Kernel {
    /// The monotonic clock. It is asked here because time passes inside the other calls.
    fn now(&self) -> Instant;

    /// Commits as many of the units as fit into one batch, and returns how many that was.
    fn commit(&mut self, units: &[Unit]) -> Result<usize, CommitError>;

    /// Has the kernel check operations on a table of their own, and commit none of them.
    fn rehearse(&mut self, family: Family, operations: Vec<Operation>) -> Result<(), CommitError>;

    /// The number of the last commit to any program's table.
    fn generation(&mut self) -> Result<u32, ReadError>;

    fn table(&mut self, family: Family) -> Result<Found, ReadError>;

    /// The same in linear time, for when nobody writes. The result may be [`Found::is_partial`].
    fn survey(&mut self, family: Family) -> Result<Found, ReadError> {
        self.table(family)
    }

    /// Dumps a set in portions. A dump may skip or repeat elements while the set changes.
    fn elements(
        &mut self,
        family: Family,
        set: &Name,
        each: &mut dyn FnMut(Vec<Element>),
    ) -> Result<(), ReadError>;

    /// The element with this one's key. Unlike a dump, a lookup is never wrong.
    fn element(
        &mut self,
        family: Family,
        set: &Name,
        key: &Element,
    ) -> Result<Option<Element>, ReadError>;

    /// Switches [`Alarm`]s on or off. They start off.
    fn listen(&mut self, on: bool) -> Result<(), ReadError>;
}

/// The kernel's table of flows.
pub trait Conntrack {
    fn now(&self) -> Instant;

    /// Deletes the flows that pass the filter and the test, going on past any that resists.
    fn delete(&mut self, filter: Filter, is_stale: &mut dyn FnMut(&Flow<'_>) -> bool) -> Cleared;
}

/// What became of one dump's stale flows.
#[derive(Debug, Default)]
#[must_use]
pub struct Cleared {
    pub deleted: u64,
    /// The destinations of the flows that the kernel would not delete.
    pub undeleted: HashSet<Frontend>,
    /// The last of those refusals.
    pub delete_error: Option<ReadError>,
    /// Why the dump broke off, if it did.
    pub dump_error: Option<ReadError>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Alarm {
    /// Another program has changed one of Sluice's tables. The text names it.
    Tampered(String, Damage),
    /// Notifications were lost, so one may have.
    Overrun,
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    /// Nothing was applied. There is at least one rejection.
    #[error("{}", .0[0])]
    Rejected(Vec<Rejection>),
    /// The outcome is unknown until the table is read back.
    #[error("the kernel's reply to a batch was lost")]
    Unconfirmed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rejection {
    pub scope: Scope,
    pub operation: String,
    pub errno: Errno,
}

impl Rejection {
    pub fn new(unit: &Unit, operation: &Operation, errno: Errno) -> Self {
        let text = operation.display(unit.family).to_string();
        Self {
            scope: unit.scope.clone(),
            operation: text.lines().next().unwrap_or_default().to_owned(),
            errno,
        }
    }

    pub fn of_batch(errno: Errno) -> Self {
        Self {
            scope: Scope::Table,
            operation: "commit".to_owned(),
            errno,
        }
    }

    /// Whether the kernel was short of memory, so that the same batch may succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self.errno, Errno::NOMEM | Errno::NOBUFS | Errno::AGAIN)
    }

    /// Whether something is missing or in the way, as when the table is not what was planned.
    pub fn suggests_drift(&self) -> bool {
        matches!(
            self.errno,
            Errno::NOENT | Errno::EXIST | Errno::BUSY | Errno::NOTEMPTY
        )
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the kernel rejected `{}`: {}",
            self.operation, self.errno
        )
    }
}
