//! Keeps one kind of object in step: a list, then watches from the list's version.
//!
//! The caller makes each [`Request`] and hands back the answer, or calls [`Watcher::fail`].
//! After each call, it takes every [`Output`].

mod backoff;
mod compare;
mod events;
#[cfg(test)]
pub mod fake;
mod messages;
mod objects;
mod probation;
mod streaming;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;
use tracing::{debug, info, warn};

pub use compare::Comparison;
pub use messages::{Cause, Event, Kind, Output, Reading, Request, Warning};
pub use objects::List;

use crate::problems::Board;
use crate::routing::{Change, ObjectName};
use backoff::Backoff;
use compare::{Schedule, is_older};
use objects::Objects;
use probation::{HEALTHY, Outcome, Probation};
use streaming::Unstreamed;

/// How long the server is asked to keep a watch open, in seconds.
///
/// A quiet resource gets no bookmarks, so the watch's end is the only sure sign of life.
const WATCH_SECONDS: Range<u64> = 90..135;
const WATCH_GRACE: Duration = Duration::from_secs(15);

/// A watch that ends further than this from its time was broken off, however cleanly.
const WATCH_TOLERANCE: Duration = Duration::from_secs(2);

/// A comparison waits this long for a new watch to end in a 410, which brings a list anyway.
const SETTLING: Duration = Duration::from_secs(1);

/// How often to ask again for an API that the cluster lacks: it may be upgraded.
const ABSENT_RECHECK: Duration = Duration::from_secs(300);

pub struct Watcher<T> {
    kind: Kind,
    rng: Rng,
    objects: Objects,
    /// The resource version to go on from. `None` calls for a list.
    version: Option<String>,
    /// Some list has succeeded, so the API exists.
    listed: bool,
    /// Contact was lost, and etcd may have been restored meanwhile.
    doubtful: bool,
    schedule: Schedule,
    probation: Probation,
    backoff: Backoff,
    /// No request is made before this time.
    resume: Instant,
    needs_reload: bool,
    watch: Option<Watch<T>>,
    /// It calls for an ordinary list, and lasts until that is over.
    unstreamed: Option<Unstreamed>,
    /// What was last logged about the failure that is going on.
    failure: Option<String>,
    outputs: VecDeque<Output<T>>,
    unhashed: Option<(ObjectName, Bytes)>,
}

struct Watch<T> {
    /// The initial events of a streaming list, until they have ended.
    list: Option<List<T>>,
    from: String,
    length: Duration,
    asked: Instant,
    opened: Option<Instant>,
    /// When it counts as hung, unless more bytes arrive.
    hung: Instant,
    /// When its probation ends, if that is still to come.
    trusted: Option<Instant>,
    /// When the next comparison starts, unless one is running.
    compare: Option<Instant>,
}

impl<T> Watcher<T> {
    /// `period` is `configSyncPeriod`.
    pub fn new(kind: Kind, period: Duration, board: &Arc<Board>, rng: Rng, now: Instant) -> Self {
        Self {
            kind,
            rng,
            objects: Objects::new(board),
            version: None,
            listed: false,
            doubtful: false,
            schedule: Schedule::new(period, now),
            probation: Probation::default(),
            backoff: Backoff::default(),
            resume: now,
            needs_reload: false,
            watch: None,
            unstreamed: None,
            failure: None,
            outputs: VecDeque::new(),
            unhashed: None,
        }
    }

    /// What to do next, once the last request is over.
    pub fn request(&mut self, now: Instant) -> Request {
        if now < self.resume {
            return Request::Wait(self.resume);
        }
        if std::mem::take(&mut self.needs_reload) {
            return Request::Reload;
        }
        if self.unstreamed.is_some() {
            return Request::List;
        }
        if self.version.is_none() {
            self.end_doubt(now);
        }
        if self.doubtful {
            return Request::Version;
        }
        let length = Duration::from_secs(self.rng.u64(WATCH_SECONDS));
        self.watch = Some(Watch {
            list: self.version.is_none().then(List::default),
            from: self.version.clone().unwrap_or_default(),
            length,
            asked: now,
            opened: None,
            hung: now + length + WATCH_GRACE,
            trusted: None,
            compare: None,
        });
        match &self.version {
            Some(version) => Request::Watch(version.clone(), length),
            None => Request::Stream(length),
        }
    }

    pub fn output(&mut self) -> Option<Output<T>> {
        // Last, so that the change does not wait for the hash.
        if self.outputs.is_empty()
            && let Some((name, encoded)) = self.unhashed.take()
        {
            self.objects.digests.put(&name, &encoded);
        }
        self.outputs.pop_front()
    }

    /// A watch from a version that lies in the future stays silent, and misses all until then.
    pub fn take_version(&mut self, theirs: &str, now: Instant) {
        if self
            .version
            .take_if(|ours| is_older(theirs, ours))
            .is_some()
        {
            let plural = self.kind.plural;
            warn!("the API server's {plural} have gone back in time, as after a restore");
        }
        self.end_doubt(now);
    }

    fn end_doubt(&mut self, now: Instant) {
        if std::mem::take(&mut self.doubtful) {
            self.schedule.note_break(now, self.rng.f64());
        }
    }

    pub fn take_item(&mut self, list: &mut List<T>, reading: Reading<T>, encoded: &[u8]) {
        self.note_problems(&reading);
        list.add(reading, encoded);
    }

    fn note_problems(&mut self, reading: &Reading<T>) {
        let is_news = self.objects.note_problems(self.kind.name, reading);
        if is_news && let Some(warning) = reading.warning.clone() {
            self.outputs
                .push_back(Output::Warning(reading.name.clone(), warning));
        }
    }

    pub fn take_list(&mut self, list: List<T>, version: String, now: Instant) {
        let objects = self.objects.replace(list);
        let plural = self.kind.plural;
        debug!("listed {} {plural} at version {version}", objects.len());
        if let Some(Unstreamed { reason, is_routine }) = self.unstreamed.take() {
            match is_routine {
                true => debug!("the API server does not stream {plural}: {reason}"),
                false => info!("listed {plural} in pages, since streaming them failed: {reason}"),
            }
        }
        self.listed = true;
        self.version = Some(version);
        let count = self.objects.digests.count();
        self.schedule.note_list(now, count, self.rng.f64());
        if !self.probation.keeps_failing() {
            self.outputs.push_back(Output::Current);
        }
        self.outputs
            .push_back(Output::Change(Change::Replace(objects), None));
    }

    /// The server has accepted the watch.
    pub fn note_open(&mut self, now: Instant) {
        if let Some(watch) = self.watch.as_mut().filter(|watch| watch.list.is_none()) {
            watch.opened = Some(now);
            watch.trusted = Some(now + self.probation.length());
            watch.compare = Some(self.schedule.due.max(now + SETTLING));
        }
        self.note_bytes(now);
    }

    /// Call it after the events in those bytes have been sent: a full queue is no silence.
    pub fn note_bytes(&mut self, now: Instant) {
        match &mut self.watch {
            Some(watch) if watch.list.is_some() => watch.note_list_bytes(now),
            Some(watch) => watch.hung = now + watch.length + WATCH_GRACE,
            None => {}
        }
    }

    /// When to call [`Self::wake`]. `None` means that the watch is over, and its comparison too.
    pub fn deadline(&self) -> Option<Instant> {
        let watch = self.watch.as_ref()?;
        let times = [Some(watch.hung), watch.trusted, watch.compare];
        times.into_iter().flatten().min()
    }

    /// A comparison that this returns runs beside the watch, so that no change waits for it.
    pub fn wake(&mut self, now: Instant) -> Option<Comparison> {
        let watch = self.watch.as_mut()?;
        if watch.hung <= now {
            let seconds = (watch.length + WATCH_GRACE).as_secs();
            let message = match watch.list {
                Some(_) => "the end of the list was not marked in time".to_owned(),
                None => format!("the API server has been silent for {seconds} s"),
            };
            self.fail(Cause::Other, message, now);
            return None;
        }
        if watch.trusted.take_if(|time| *time <= now).is_some() {
            self.note_current();
            return None;
        }
        watch.compare.take_if(|time| *time <= now)?;
        let version = self.version.clone().unwrap_or_default();
        Some(Comparison::new(self.objects.digests.clone(), version))
    }

    pub fn take_comparison(&mut self, compared: Result<Comparison, String>, now: Instant) {
        let plural = self.kind.plural;
        match compared {
            Ok(comparison) => {
                let count = self.objects.digests.count();
                self.schedule.note_comparison(now, count, self.rng.f64());
                if comparison.differs(&self.objects.digests) {
                    warn!(
                        "the API server's {plural} differ from those watched, as after a restore"
                    );
                    self.version = None;
                    self.close(None, now);
                }
            }
            Err(message) => {
                warn!("cannot compare {plural} with a list, and will try again: {message}");
                self.schedule.note_failure(now);
            }
        }
        if let Some(watch) = &mut self.watch {
            watch.compare = Some(self.schedule.due);
        }
    }

    fn note_current(&mut self) {
        self.outputs.push_back(Output::Current);
        if self.failure.take().is_some() {
            info!("watching {} again", self.kind.plural);
        }
    }

    /// The server has ended the watch cleanly.
    pub fn note_end(&mut self, now: Instant) {
        if self.is_streaming() {
            let message = "the watch has ended before the list";
            return self.fail_streaming(Cause::Other, message.to_owned(), now);
        }
        let Some(watch) = &self.watch else { return };
        self.doubtful |= (now - watch.asked).abs_diff(watch.length) > WATCH_TOLERANCE;
        let lasted = self.judge(false, now);
        if self.probation.keeps_failing() {
            let message = "the API server keeps ending the watch at once";
            return self.retry(Cause::Other, message.to_owned(), now);
        }
        if lasted >= HEALTHY {
            self.note_current();
        }
        self.close(None, now);
    }

    /// The last request has failed, or the watch has.
    pub fn fail(&mut self, cause: Cause, message: String, now: Instant) {
        if self.is_streaming() {
            return self.fail_streaming(cause, message, now);
        }
        self.unstreamed = None;
        self.judge(cause != Cause::Broken, now);
        self.retry(cause, message, now);
    }

    /// Tells probation how the watch went, if there was one, and returns how long it was open.
    fn judge(&mut self, faulty: bool, now: Instant) -> Duration {
        let Some(watch) = &self.watch else {
            return Duration::ZERO;
        };
        let lasted = now - watch.opened.unwrap_or(now);
        self.probation.note(Outcome {
            lasted,
            advanced: self.version.as_ref() != Some(&watch.from),
            faulty,
        });
        lasted
    }

    /// Drops the watch, if there is one, and sets the time of the next request.
    fn close(&mut self, failure: Option<Cause>, now: Instant) {
        let watch = self.watch.take();
        if watch.is_some_and(|watch| now - watch.asked >= HEALTHY) {
            self.backoff = Backoff::default();
            if failure.is_none() {
                return;
            }
        }
        let asked = match failure {
            Some(Cause::Refused(_, retry_after)) => retry_after,
            _ => None,
        };
        self.resume = now + self.backoff.next(asked, self.rng.f64());
    }

    fn retry(&mut self, cause: Cause, message: String, now: Instant) {
        self.close(Some(cause), now);
        let plural = self.kind.plural;
        let is_gone = matches!(cause, Cause::Refused(410, _));
        self.needs_reload = !is_gone;
        // After garbage, the same bytes would come again.
        if is_gone || cause == Cause::Garbage {
            self.version = None;
        }
        if is_gone && !self.probation.keeps_failing() {
            debug!("listing {plural} again: {message}");
            return;
        }
        // A cluster that lacks an API has no role that allows it either.
        let is_refused = matches!(cause, Cause::Refused(403 | 404, _));
        let is_absent = is_refused && self.kind.optional && !self.listed;
        if self.failure.as_ref() != Some(&message) {
            match is_absent {
                true => info!("going on without {plural}: {message}"),
                false => warn!("cannot follow {plural}, and will keep trying: {message}"),
            }
        }
        self.failure = Some(message);
        if is_absent {
            self.outputs.push_back(Output::Absent);
            self.outputs
                .push_back(Output::Change(Change::Replace(Vec::new()), None));
            self.resume = now + ABSENT_RECHECK;
        } else {
            self.outputs.push_back(Output::Failed);
            self.doubtful |= !matches!(cause, Cause::Refused(429, _));
        }
    }
}
