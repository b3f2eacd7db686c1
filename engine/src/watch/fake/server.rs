//! One kind of object, with versions, a history and faults.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::routing::ObjectName;
use crate::watch::messages::Cause;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Old versions answer 410, and open watches end.
    Compact,
    /// The connections of open watches break.
    Break,
    /// Open watches fall silent for ever.
    Hang,
    /// Watches break, and nothing is answered for a while.
    Outage,
    /// The objects and the version go back to an earlier point, and watches break.
    Restore,
    /// New requests answer 429 for a while.
    Throttle,
    /// Open watches bring bytes that cannot be decoded.
    Garbage,
    /// Lists break off halfway for a while. Streaming ones end cleanly there.
    ShortLists,
    /// Watches end cleanly, and for a while new ones end at once.
    ShortWatches,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::Compact,
        Self::Break,
        Self::Hang,
        Self::Outage,
        Self::Restore,
        Self::Throttle,
        Self::Garbage,
        Self::ShortLists,
        Self::ShortWatches,
    ];

    /// How long those last that go on for a while.
    pub const LENGTH: Duration = Duration::from_secs(60);
}

/// What becomes of a request for a streaming list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Streaming {
    Offered,
    /// The feature gate is off.
    Refused,
    /// An ERROR event follows the 200, as with an old etcd.
    Failing,
    /// A relay drops the parameters. The objects come, and no bookmark marks their end.
    Ignored,
}

impl Streaming {
    pub const ALL: [Self; 4] = [Self::Offered, Self::Refused, Self::Failing, Self::Ignored];
}

/// One write. Without an object, it is a deletion.
#[derive(Clone, Debug)]
pub(super) struct Write<T> {
    pub name: ObjectName,
    pub version: usize,
    pub object: Option<T>,
    pub encoded: Bytes,
}

#[derive(Debug)]
pub struct Server<T> {
    pub(super) kind: &'static str,
    pub streaming: Streaming,
    objects: BTreeMap<ObjectName, T>,
    /// Every write, oldest first. Other kinds use up versions too, so there are gaps.
    history: Vec<Write<T>>,
    pub(super) version: usize,
    /// The oldest version that a watch can start from.
    pub(super) oldest: usize,
    /// The faults that hit open watches. A watch meets the first one after its start.
    pub(super) cuts: Vec<Fault>,
    /// The faults that go on for a while, each with its end.
    lasting: Vec<(Fault, Instant)>,
}

impl<T: Clone + Debug + PartialEq> Server<T> {
    pub fn new(kind: &'static str) -> Self {
        Self {
            kind,
            streaming: Streaming::Offered,
            objects: BTreeMap::new(),
            history: Vec::new(),
            version: 1,
            oldest: 1,
            cuts: Vec::new(),
            lasting: Vec::new(),
        }
    }

    pub fn put(&mut self, name: ObjectName, object: T) {
        self.objects.insert(name.clone(), object.clone());
        self.record(name, Some(object));
    }

    pub fn delete(&mut self, name: &ObjectName) {
        if self.objects.remove(name).is_some() {
            self.record(name.clone(), None);
        }
    }

    pub fn objects(&self) -> &BTreeMap<ObjectName, T> {
        &self.objects
    }

    pub fn inject(&mut self, fault: Fault, now: Instant) {
        match fault {
            Fault::Compact => {
                // A write of another kind, so that even a client that is up to date gets a 410.
                self.version += 1;
                self.oldest = self.version;
            }
            Fault::Restore => self.restore(),
            Fault::Outage | Fault::Throttle | Fault::ShortLists | Fault::ShortWatches => {
                self.lasting.retain(|&(_, end)| now < end);
                self.lasting.push((fault, now + Fault::LENGTH));
            }
            Fault::Break | Fault::Hang | Fault::Garbage => {}
        }
        if !matches!(fault, Fault::Throttle | Fault::ShortLists) {
            self.cuts.push(fault);
        }
    }

    fn record(&mut self, name: ObjectName, object: Option<T>) {
        self.version += 1;
        self.history.push(Write {
            name,
            version: self.version,
            encoded: format!("{} {object:?}", self.version).into(),
            object,
        });
    }

    /// Goes back by one to five versions: few enough that new writes often pass the old version.
    fn restore(&mut self) {
        let lost = 1 + self.version % 5;
        self.version = self.version.saturating_sub(lost).max(1);
        self.oldest = self.oldest.min(self.version);
        self.history.retain(|write| write.version <= self.version);
        let writes = self.list().into_iter();
        let objects = writes.filter_map(|write| Some((write.name.clone(), write.object.clone()?)));
        self.objects = objects.collect();
    }

    pub(super) fn has(&self, fault: Fault, now: Instant) -> bool {
        let mut lasting = self.lasting.iter();
        lasting.any(|&(other, end)| other == fault && now < end)
    }

    /// Whether a new request is served.
    pub(super) fn admit(&self, now: Instant) -> Result<(), Cause> {
        if self.has(Fault::Outage, now) {
            return Err(Cause::Other);
        }
        if self.has(Fault::Throttle, now) {
            return Err(Cause::Refused(429, Some(Duration::from_secs(2))));
        }
        Ok(())
    }

    /// The last write of each object that exists.
    pub(super) fn list(&self) -> Vec<&Write<T>> {
        let writes = self.history.iter();
        let last: BTreeMap<_, _> = writes.map(|write| (&write.name, write)).collect();
        let existing = last.into_values().filter(|write| write.object.is_some());
        existing.collect()
    }

    /// A version in the future is no error: nothing comes until the server has passed it.
    pub(super) fn since(&self, version: usize) -> &[Write<T>] {
        let known = self.history.partition_point(|old| old.version <= version);
        &self.history[known..]
    }
}
