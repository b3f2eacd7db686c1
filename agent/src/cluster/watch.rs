//! Keeps one kind of object in step: a list, then watches from the list's version.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Fuse, FusedFuture, FutureExt};
use http::StatusCode;
use sluice_engine::event::{Origin, Stamp};
use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::routing::{Change, ObjectName};
use sluice_proto::kubernetes::{self, Object, WatchDecoder, WatchEvent};
use tokio::time::sleep_until;
use tracing::{debug, info, warn};

use super::backoff::Backoff;
use super::client::{Body, next_chunk};
use super::compare::{Comparison, Digests, Schedule, is_older};
use super::convert::{Reading, Resource, read};
use super::probation::{HEALTHY, Outcome, Probation};
use super::{Client, Error, list};
use crate::config::Config;
use crate::observe::{Feed, Metrics};
use crate::queue::Queue;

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

#[derive(Clone)]
pub struct Context {
    pub client: Client,
    pub config: Arc<Config>,
    pub queue: Queue,
    pub metrics: Arc<Metrics>,
}

struct Follower<T> {
    context: Context,
    feed: Feed,
    unreadable: Problems<ObjectName>,
    remarks: Problems<ObjectName>,
    /// The resource version to go on from. `None` calls for a list.
    version: Option<String>,
    /// Some list has succeeded, so the API exists.
    listed: bool,
    /// Contact was lost, and etcd may have been restored meanwhile.
    doubtful: bool,
    digests: Digests,
    schedule: Schedule,
    probation: Probation,
    /// What was last logged about the failure that is going on.
    failure: Option<String>,
    resource: PhantomData<T>,
}

pub async fn follow<T: Resource>(context: Context) {
    let mut follower = Follower::<T> {
        feed: context.metrics.feeds.feed(T::PLURAL),
        unreadable: Problems::new(&context.metrics.board, ProblemKind::Unreadable),
        remarks: Problems::new(&context.metrics.board, ProblemKind::Value),
        schedule: Schedule::new(context.config.config_sync_period, Instant::now()),
        context,
        version: None,
        listed: false,
        doubtful: false,
        digests: Digests::default(),
        probation: Probation::default(),
        failure: None,
        resource: PhantomData,
    };
    let mut backoff = Backoff::default();
    loop {
        let (started, outcome) = match follower.catch_up().await {
            Ok(version) => (Instant::now(), follower.watch(version).await),
            Err(error) => (Instant::now(), Err(error)),
        };
        if started.elapsed() >= HEALTHY {
            backoff = Backoff::default();
            if outcome.is_ok() {
                continue;
            }
        }
        let asked = outcome.as_ref().err().and_then(Error::retry_after);
        let delay = backoff.next(asked, fastrand::f64());
        let Err(error) = outcome else {
            tokio::time::sleep(delay).await;
            continue;
        };
        tokio::time::sleep(follower.fail(&error).await.unwrap_or(delay)).await;
        if error.code() != Some(StatusCode::GONE) {
            follower.context.client.reload().await;
        }
    }
}

fn stamp(received: Instant, trigger: Option<std::time::SystemTime>) -> Stamp {
    Stamp {
        received,
        decoded: Instant::now(),
        trigger,
    }
}

impl<T: Resource> Follower<T> {
    /// Returns the version to watch from.
    async fn catch_up(&mut self) -> Result<String, Error> {
        if self.doubtful && self.has_gone_back().await? {
            warn!(
                "the API server's {} have gone back in time, as after a restore",
                T::PLURAL
            );
            self.version = None;
        }
        if std::mem::take(&mut self.doubtful) {
            self.schedule.note_break(Instant::now(), fastrand::f64());
        }
        match self.version.clone() {
            Some(version) => Ok(version),
            None => self.list().await,
        }
    }

    /// A watch from a version that lies in the future stays silent, and misses all until then.
    async fn has_gone_back(&mut self) -> Result<bool, Error> {
        let Some(ours) = &self.version else {
            return Ok(false);
        };
        let theirs = list::version::<T>(&self.context.client, &self.context.config).await?;
        Ok(is_older(&theirs, ours))
    }

    /// The list counts only once it is whole.
    async fn list(&mut self) -> Result<String, Error> {
        self.feed.lists.inc();
        let Context { client, config, .. } = self.context.clone();
        let mut objects = Vec::new();
        let mut seen = HashSet::new();
        let mut digests = Digests::default();
        let take = |encoded: Bytes| {
            let Some(reading) = self.read(encoded.clone()) else {
                return;
            };
            seen.insert(reading.name.clone());
            digests.put(&reading.name, &encoded);
            if let Some(object) = reading.object.transpose() {
                objects.push((reading.name, object.ok()));
            }
        };
        let version = list::all::<T>(&client, &config, take).await?;
        self.unreadable.retain(|name| seen.contains(name));
        self.remarks.retain(|name| seen.contains(name));
        debug!(
            "listed {} {} at version {version}",
            objects.len(),
            T::PLURAL
        );
        self.listed = true;
        self.schedule
            .note_list(Instant::now(), digests.count(), fastrand::f64());
        self.digests = digests;
        if !self.probation.keeps_failing() {
            self.feed.heard();
        }
        self.send(Change::Replace(objects), None).await;
        Ok(self.version.insert(version).clone())
    }

    async fn watch(&mut self, version: String) -> Result<(), Error> {
        let length = Duration::from_secs(fastrand::u64(WATCH_SECONDS));
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &version),
            ("timeoutSeconds", &length.as_secs().to_string()),
        ];
        let path = list::path::<T>(&self.context.config, &parameters);
        let asked = Instant::now();
        let (opened, result) = match self.context.client.get(&path).await {
            Ok(body) => (Instant::now(), self.stream(body, length).await),
            Err(error) => (Instant::now(), Err(error)),
        };
        if result.is_ok() && self.version.is_none() {
            // A comparison has ended it, and not the server.
            return Ok(());
        }
        let lasted = opened.elapsed();
        self.probation.note(Outcome {
            lasted,
            advanced: self.version != Some(version),
            faulty: !matches!(result, Ok(()) | Err(Error::Broken(_))),
        });
        result?;
        self.doubtful |= asked.elapsed().abs_diff(length) > WATCH_TOLERANCE;
        if self.probation.keeps_failing() {
            return Err(Error::Ended);
        }
        if lasted >= HEALTHY {
            self.note_current();
        }
        Ok(())
    }

    /// Reads events until the watch ends, or a comparison calls for a list. Comparisons run beside
    /// the watch, so that no change waits for one.
    async fn stream(&mut self, mut body: Body, length: Duration) -> Result<(), Error> {
        let Context { client, config, .. } = self.context.clone();
        let opened = Instant::now();
        let mut probation = pin!(sleep_until((opened + self.probation.length()).into()).fuse());
        let mut due = pin!(sleep_until(self.schedule.due.max(opened + SETTLING).into()).fuse());
        let mut comparison = pin!(Fuse::terminated());
        let mut decoder = WatchDecoder::default();
        let mut begun = None;
        loop {
            let chunk = tokio::select! {
                chunk = next_chunk(&mut body, length + WATCH_GRACE) => chunk?,
                () = &mut probation => {
                    self.note_current();
                    continue;
                }
                () = &mut due => {
                    let version = self.version.clone().unwrap_or_default();
                    let start = Comparison::new(self.digests.clone(), version);
                    comparison.set(list::compare::<T>(&client, &config, start).fuse());
                    continue;
                }
                compared = &mut comparison => {
                    if self.has_diverged(compared) {
                        self.version = None;
                        return Ok(());
                    }
                    due.set(sleep_until(self.schedule.due.into()).fuse());
                    continue;
                }
            };
            let Some(chunk) = chunk else {
                return Ok(decoder.finish()?);
            };
            let now = Instant::now();
            decoder.push(&chunk);
            // An event counts from its first byte.
            while let Some(event) = decoder.next_event()? {
                let before = self.version.clone();
                self.take(event, begun.take().unwrap_or(now)).await?;
                if probation.is_terminated() || self.version != before {
                    self.note_current();
                }
            }
            begun = begun.or((!decoder.is_empty()).then_some(now));
        }
    }

    fn note_current(&mut self) {
        self.feed.heard();
        if self.failure.take().is_some() {
            info!("watching {} again", T::PLURAL);
        }
    }

    fn has_diverged(&mut self, compared: Result<Comparison, Error>) -> bool {
        let plural = T::PLURAL;
        let comparison = match compared {
            Ok(comparison) => comparison,
            Err(error) => {
                let message = describe(&error);
                warn!("cannot compare {plural} with a list, and will try again: {message}");
                self.schedule.note_failure(Instant::now());
                return false;
            }
        };
        self.schedule
            .note_comparison(Instant::now(), self.digests.count(), fastrand::f64());
        let differs = comparison.differs(&self.digests);
        if differs {
            warn!("the API server's {plural} differ from those watched, as after a restore");
        }
        differs
    }

    async fn take(&mut self, event: WatchEvent, received: Instant) -> Result<(), Error> {
        match event {
            WatchEvent::Error(status) => return Err(status.into()),
            WatchEvent::Bookmark(object) => drop(self.pass(object)?),
            WatchEvent::Deleted(object) => {
                let name = self.pass(object)?;
                self.unreadable.set(&name, []);
                self.remarks.set(&name, []);
                self.digests.remove(&name);
                self.send_event(name, None, stamp(received, None)).await;
            }
            WatchEvent::Added(encoded) | WatchEvent::Modified(encoded) => {
                let Some(reading) = self.read(encoded.clone()) else {
                    return Ok(());
                };
                self.version = Some(reading.version);
                // Otherwise the last version that made sense stays in force.
                if let Ok(object) = reading.object {
                    let trigger = reading.trigger.filter(|_| object.is_some());
                    let stamp = stamp(received, trigger);
                    self.send_event(reading.name.clone(), object, stamp).await;
                }
                // Last, so that the change does not wait for the hash.
                self.digests.put(&reading.name, &encoded);
            }
        }
        Ok(())
    }

    async fn send_event(&self, name: ObjectName, object: Option<T>, stamp: Stamp) {
        let origin = Origin {
            kind: T::KIND,
            name: name.clone(),
            version: self.version.clone().unwrap_or_default(),
            deleted: object.is_none(),
        };
        let change = match object {
            Some(object) => Change::Put(name, object),
            None => Change::Remove(name),
        };
        self.send(change, Some((origin, stamp))).await;
    }

    /// Notes an object's version, and returns its name.
    fn pass(&mut self, object: Bytes) -> Result<ObjectName, Error> {
        let meta = kubernetes::decode::<Object>(object)?.metadata;
        self.version = Some(meta.resource_version);
        Ok(ObjectName::new(&meta.namespace, &meta.name))
    }

    /// `None` if not even the object's name can be read.
    fn read(&mut self, object: Bytes) -> Option<Reading<T>> {
        let mut reading = read::<T>(object, &self.context.config)
            .inspect_err(|error| warn!("skipped a {} without a readable name: {error}", T::KIND))
            .ok()?;
        let (kind, name) = (T::KIND, &reading.name);
        let reason = reading.object.as_ref().err();
        let skipped = reason.map(|reason| format!("{kind} {name} is skipped: {reason}"));
        self.unreadable.set(name, skipped);
        let remarks = reading.remarks.drain(..);
        self.remarks.set(
            name,
            remarks.map(|remark| format!("{kind} {name}: {remark}")),
        );
        Some(reading)
    }

    async fn send(&self, change: Change<T>, event: Option<(Origin, Stamp)>) {
        let update = T::update(change);
        self.context.metrics.compatible.queued(&update);
        self.context.queue.update(update, event).await;
    }

    /// Returns how long to wait, if that is not for the backoff to say.
    async fn fail(&mut self, error: &Error) -> Option<Duration> {
        let code = error.code();
        if code == Some(StatusCode::GONE) {
            self.version = None;
            if !self.probation.keeps_failing() {
                debug!("listing {} again: {error}", T::PLURAL);
                return None;
            }
        }
        // A cluster that lacks an API has no role that allows it either.
        let absent = matches!(code, Some(StatusCode::NOT_FOUND | StatusCode::FORBIDDEN));
        let absent = absent && T::OPTIONAL && !self.listed;
        let (message, plural) = (describe(error), T::PLURAL);
        if self.failure.as_ref() != Some(&message) {
            match absent {
                true => info!("going on without {plural}: {message}"),
                false => warn!("cannot follow {plural}, and will keep trying: {message}"),
            }
        }
        self.failure = Some(message);
        if absent {
            self.feed.give_up();
            self.send(Change::Replace(Vec::new()), None).await;
            return Some(ABSENT_RECHECK);
        }
        self.feed.failed();
        self.doubtful |= code != Some(StatusCode::TOO_MANY_REQUESTS);
        // The same bytes would come again.
        if let Error::Unreadable(error) = error
            && !matches!(error, kubernetes::Error::Truncated)
        {
            self.version = None;
        }
        None
    }
}
