//! Does in simulated time what the agent's `cluster::watch` does with sockets.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::server::{Fault, Server, Streaming, Write};
use crate::event::{Origin, Stamp};
use crate::routing::Change;
use crate::watch::{Cause, Comparison, Event, Kind, List, Output, Reading, Request, Watcher};

const CONFIG_SYNC_PERIOD: Duration = Duration::from_secs(15 * 60);

/// A comparison takes time, so that the watch can bring changes meanwhile. Other answers take none.
const COMPARISON_TIME: Duration = Duration::from_millis(500);

/// More turns than this at one instant are a busy loop.
const MOST_TURNS: usize = 20;

type Sent<T> = (Change<T>, Option<(Origin, Stamp)>);

struct Connection {
    /// The last version that the server has sent.
    version: usize,
    /// How many of the server's cuts came before this watch.
    cuts: usize,
    /// When the server ends it, unless it hangs.
    end: Option<Instant>,
    comparison: Option<(Comparison, Instant)>,
}

pub struct Client<T> {
    seed: u64,
    /// Made at the first step, when the kind is known.
    watcher: Option<Watcher<T>>,
    connection: Option<Connection>,
    deadline: Instant,
    sent: Vec<Sent<T>>,
    /// How many requests have been made, comparisons included.
    pub requests: usize,
    /// How many of those were ordinary lists in the place of streaming ones.
    pub fallbacks: usize,
    /// The data has counted as current, and nothing has failed since.
    pub is_current: bool,
}

impl<T: Clone + Debug + PartialEq> Client<T> {
    pub fn new(seed: u64, now: Instant) -> Self {
        Self {
            seed,
            watcher: None,
            connection: None,
            deadline: now,
            sent: Vec::new(),
            requests: 0,
            fallbacks: 0,
            is_current: false,
        }
    }

    /// Does all that can be done at `now`, and returns what the agent would send to its loop.
    pub fn step(&mut self, server: &Server<T>, now: Instant) -> Vec<Sent<T>> {
        let mut watcher = self.watcher.take().unwrap_or_else(|| {
            let kind = Kind {
                name: server.kind,
                plural: server.kind,
                optional: false,
            };
            let rng = Rng::with_seed(self.seed);
            Watcher::new(kind, CONFIG_SYNC_PERIOD, &Arc::default(), rng, now)
        });
        for _ in 0..MOST_TURNS {
            self.deadline = now;
            let result = match self.connection.take() {
                Some(connection) => self.stream(&mut watcher, connection, server, now),
                None => self.request(&mut watcher, server, now),
            };
            if let Err(cause) = result {
                watcher.fail(cause, format!("{cause:?}"), now);
            }
            self.send(&mut watcher);
            if self.deadline > now {
                self.watcher = Some(watcher);
                return std::mem::take(&mut self.sent);
            }
        }
        panic!("the client with seed {} is in a busy loop", self.seed);
    }

    /// When to step again if the server does not change. Always later than the last step.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    fn request(
        &mut self,
        watcher: &mut Watcher<T>,
        server: &Server<T>,
        now: Instant,
    ) -> Result<(), Cause> {
        match watcher.request(now) {
            Request::Wait(until) => self.deadline = until,
            Request::Reload => {}
            Request::Version => {
                self.ask(server, now)?;
                watcher.take_version(&server.version.to_string(), now);
            }
            Request::List => {
                self.fallbacks += 1;
                let mut list = List::default();
                let version = self.list(server, now, |write| {
                    watcher.take_item(&mut list, reading(write), &write.encoded);
                })?;
                watcher.take_list(list, version, now);
            }
            Request::Stream(length) => {
                self.ask(server, now)?;
                if self.send_initial_events(watcher, server, now)? {
                    self.connect(server, server.version, length, now);
                }
            }
            Request::Watch(version, length) => {
                self.ask(server, now)?;
                watcher.note_open(now);
                let version = version.parse().expect("a version of this server");
                // The real server says so in an ERROR event, after its 200.
                if version < server.oldest {
                    return Err(Cause::Refused(410, None));
                }
                self.connect(server, version, length, now);
            }
        }
        Ok(())
    }

    fn connect(&mut self, server: &Server<T>, version: usize, length: Duration, now: Instant) {
        let is_short = server.has(Fault::ShortWatches, now);
        self.connection = Some(Connection {
            version,
            cuts: server.cuts.len(),
            end: Some(if is_short { now } else { now + length }),
            comparison: None,
        });
    }

    /// Returns whether the watch goes on.
    fn send_initial_events(
        &mut self,
        watcher: &mut Watcher<T>,
        server: &Server<T>,
        now: Instant,
    ) -> Result<bool, Cause> {
        if server.streaming == Streaming::Refused {
            return Err(Cause::Refused(422, None));
        }
        watcher.note_open(now);
        if server.streaming == Streaming::Failing {
            return Err(Cause::Refused(500, None));
        }
        let is_short = server.has(Fault::ShortLists, now);
        let stride = if is_short { 2 } else { 1 };
        for write in server.list().into_iter().step_by(stride) {
            self.take(watcher, event(write), now);
        }
        if is_short {
            watcher.note_end(now);
        } else if server.streaming == Streaming::Offered {
            self.take(
                watcher,
                Event::InitialEventsEnd(server.version.to_string()),
                now,
            );
        }
        Ok(!is_short)
    }

    fn ask(&mut self, server: &Server<T>, now: Instant) -> Result<(), Cause> {
        self.requests += 1;
        server.admit(now)
    }

    fn list(
        &mut self,
        server: &Server<T>,
        now: Instant,
        each: impl FnMut(&Write<T>),
    ) -> Result<String, Cause> {
        self.ask(server, now)?;
        let writes = server.list();
        if server.has(Fault::ShortLists, now) {
            writes.into_iter().step_by(2).for_each(each);
            return Err(Cause::Broken);
        }
        writes.into_iter().for_each(each);
        Ok(server.version.to_string())
    }

    /// Puts the connection back if the watch goes on.
    fn stream(
        &mut self,
        watcher: &mut Watcher<T>,
        mut connection: Connection,
        server: &Server<T>,
        now: Instant,
    ) -> Result<(), Cause> {
        match server.cuts.get(connection.cuts) {
            None => self.deliver(watcher, &mut connection, server, now),
            Some(Fault::Hang) => connection.end = None,
            Some(Fault::Compact | Fault::ShortWatches) => connection.end = Some(now),
            Some(Fault::Garbage) => return Err(Cause::Garbage),
            Some(_) => return Err(Cause::Broken),
        }
        if connection.end.is_some_and(|end| end <= now) {
            watcher.note_end(now);
            return Ok(());
        }
        if let Some((comparison, _)) = connection.comparison.take_if(|(_, end)| *end <= now) {
            let compared = self.compare(comparison, server, now);
            watcher.take_comparison(compared.map_err(|cause| format!("{cause:?}")), now);
        }
        if watcher.deadline().is_some_and(|deadline| deadline <= now)
            && let Some(comparison) = watcher.wake(now)
        {
            connection.comparison = Some((comparison, now + COMPARISON_TIME));
        }
        if let Some(deadline) = watcher.deadline() {
            let compared = connection.comparison.as_ref().map(|(_, end)| *end);
            let others = [connection.end, compared].into_iter().flatten();
            self.deadline = others.fold(deadline, Instant::min);
            self.connection = Some(connection);
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        watcher: &mut Watcher<T>,
        connection: &mut Connection,
        server: &Server<T>,
        now: Instant,
    ) {
        for write in server.since(connection.version) {
            connection.version = write.version;
            self.take(watcher, event(write), now);
        }
    }

    fn take(&mut self, watcher: &mut Watcher<T>, event: Event<T>, now: Instant) {
        let stamp = Stamp {
            received: now,
            decoded: now,
            trigger: None,
        };
        watcher.take_event(event, stamp);
        self.send(watcher);
        watcher.note_bytes(now);
    }

    fn compare(
        &mut self,
        mut comparison: Comparison,
        server: &Server<T>,
        now: Instant,
    ) -> Result<Comparison, Cause> {
        let version = self.list(server, now, |write| {
            comparison.see_object(&write.name, &write.version.to_string(), &write.encoded);
        })?;
        comparison.see_list_version(&version);
        Ok(comparison)
    }

    fn send(&mut self, watcher: &mut Watcher<T>) {
        while let Some(output) = watcher.output() {
            match output {
                Output::Change(change, event) => self.sent.push((change, event)),
                Output::Warning(..) => {}
                Output::Current => self.is_current = true,
                Output::Failed | Output::Absent => self.is_current = false,
            }
        }
    }
}

fn event<T: Clone>(write: &Write<T>) -> Event<T> {
    match write.object {
        Some(_) => Event::Object(reading(write), write.encoded.clone()),
        None => Event::Deletion(write.name.clone(), write.version.to_string()),
    }
}

fn reading<T: Clone>(write: &Write<T>) -> Reading<T> {
    Reading {
        name: write.name.clone(),
        version: write.version.to_string(),
        object: Ok(write.object.clone()),
        remarks: Vec::new(),
        warning: None,
        trigger: None,
    }
}
