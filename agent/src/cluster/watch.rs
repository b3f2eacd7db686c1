//! Keeps one kind of object in step: a list, then watches from the list's version.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::StatusCode;
use sluice_proto::kubernetes::{self, ListDecoder, ListMeta, Object, WatchDecoder, WatchEvent};
use tracing::{debug, info, warn};

use super::backoff::Backoff;
use super::client::{PATIENCE, next_chunk};
use super::convert::{Reading, Resource, read};
use super::{Client, Error};
use crate::admin::Origin;
use crate::apply::Queue;
use crate::config::Config;
use crate::report::{Feed, Metrics, ProblemKind, Problems, Stamp, describe};
use crate::routing::{Change, ObjectName};

const PAGE_SIZE: u32 = 500;

/// How long the server is asked to keep a watch open, in seconds.
///
/// A quiet resource gets no bookmarks, so the watch's end is the only sure sign of life.
const WATCH_SECONDS: Range<u64> = 90..135;
const WATCH_GRACE: Duration = Duration::from_secs(15);

/// After this many in a row, the version is checked.
const SILENT_WATCHES: u32 = 5;

/// A watch that lasted this long has ended for a new reason, and is retried promptly.
const HEALTHY: Duration = Duration::from_secs(10);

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
    silent_watches: u32,
    /// What was last logged about the failure that is going on.
    failure: Option<String>,
    resource: PhantomData<T>,
}

pub async fn follow<T: Resource>(context: Context) {
    let mut follower = Follower::<T> {
        feed: context.metrics.feed(T::PLURAL),
        unreadable: Problems::new(&context.metrics, ProblemKind::Unreadable),
        remarks: Problems::new(&context.metrics, ProblemKind::Value),
        context,
        version: None,
        listed: false,
        doubtful: false,
        silent_watches: 0,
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
        let delay = match outcome {
            Ok(()) => delay,
            Err(error) => follower.fail(&error).await.unwrap_or(delay),
        };
        tokio::time::sleep(delay).await;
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
        self.doubtful = false;
        match self.version.clone() {
            Some(version) => Ok(version),
            None => self.list().await,
        }
    }

    /// A watch from a version that lies in the future stays silent, and misses all until then.
    async fn has_gone_back(&mut self) -> Result<bool, Error> {
        let Some(ours) = self.version.clone() else {
            return Ok(false);
        };
        let theirs = self.page(1, "", |_, _| {}).await?.resource_version;
        // Versions are decimal numbers without leading zeros.
        Ok((theirs.len(), theirs) < (ours.len(), ours))
    }

    /// The list is a consistent one, never a cache's, and counts only once it is whole.
    async fn list(&mut self) -> Result<String, Error> {
        self.feed.lists.inc();
        let (mut objects, mut seen, mut token) = (Vec::new(), HashSet::new(), String::new());
        let version = loop {
            let take = |this: &mut Self, item| {
                let Some(reading) = this.read(item) else {
                    return;
                };
                seen.insert(reading.name.clone());
                if let Some(object) = reading.object.transpose() {
                    objects.push((reading.name, object.ok()));
                }
            };
            let page = self.page(PAGE_SIZE, &token, take).await?;
            token = page.continue_token;
            if token.is_empty() {
                break page.resource_version;
            }
        };
        self.unreadable.retain(|name| seen.contains(name));
        self.remarks.retain(|name| seen.contains(name));
        debug!(
            "listed {} {} at version {version}",
            objects.len(),
            T::PLURAL
        );
        self.listed = true;
        self.feed.heard();
        self.send(Change::Replace(objects), None).await;
        Ok(self.version.insert(version).clone())
    }

    async fn page(
        &mut self,
        limit: u32,
        token: &str,
        mut each: impl FnMut(&mut Self, Bytes),
    ) -> Result<ListMeta, Error> {
        let path = self.path(&[("limit", &limit.to_string()), ("continue", token)]);
        let mut body = self.context.client.get(&path).await?;
        let mut decoder = ListDecoder::default();
        while let Some(chunk) = next_chunk(&mut body, PATIENCE).await? {
            decoder.push(&chunk);
            while let Some(item) = decoder.next_item()? {
                each(self, item);
            }
        }
        Ok(decoder.finish()?)
    }

    async fn watch(&mut self, version: String) -> Result<(), Error> {
        let seconds = fastrand::u64(WATCH_SECONDS);
        let patience = Duration::from_secs(seconds) + WATCH_GRACE;
        let path = self.path(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &version),
            ("timeoutSeconds", &seconds.to_string()),
        ]);
        let mut body = self.context.client.get(&path).await?;
        self.feed.heard();
        if self.failure.take().is_some() {
            info!("watching {} again", T::PLURAL);
        }
        let (mut decoder, mut begun) = (WatchDecoder::default(), None);
        while let Some(chunk) = next_chunk(&mut body, patience).await? {
            let now = Instant::now();
            decoder.push(&chunk);
            // An event counts from its first byte.
            while let Some(event) = decoder.next_event()? {
                self.take(event, begun.take().unwrap_or(now)).await?;
            }
            begun = begun.or((!decoder.is_empty()).then_some(now));
            self.feed.heard();
        }
        // A watch from the future is as silent as one of a quiet resource, and ends as cleanly.
        let silent = self.version.as_ref() == Some(&version);
        self.silent_watches = if silent { self.silent_watches + 1 } else { 0 };
        self.doubtful |= silent && self.silent_watches.is_multiple_of(SILENT_WATCHES);
        Ok(decoder.finish()?)
    }

    async fn take(&mut self, event: WatchEvent, received: Instant) -> Result<(), Error> {
        let (change, trigger) = match event {
            WatchEvent::Error(status) => return Err(status.into()),
            WatchEvent::Bookmark(object) => return self.pass(object).map(drop),
            WatchEvent::Deleted(object) => {
                let name = self.pass(object)?;
                self.unreadable.set(&name, []);
                self.remarks.set(&name, []);
                (Change::Remove(name), None)
            }
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                let Some(reading) = self.read(object) else {
                    return Ok(());
                };
                self.version = Some(reading.version);
                match reading.object {
                    Ok(Some(object)) => (Change::Put(reading.name, object), reading.trigger),
                    Ok(None) => (Change::Remove(reading.name), None),
                    // The last version that made sense stays in force.
                    Err(_) => return Ok(()),
                }
            }
        };
        if let Change::Put(name, _) | Change::Remove(name) = &change {
            let origin = Origin {
                kind: T::KIND,
                name: name.clone(),
                version: self.version.clone().unwrap_or_default(),
                deleted: matches!(change, Change::Remove(_)),
            };
            self.send(change, Some((origin, Stamp::new(received, trigger))))
                .await;
        }
        Ok(())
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
            debug!("listing {} again: {error}", T::PLURAL);
            self.version = None;
            return None;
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
        // The token, the certificates or the server's address may have been replaced.
        if let Ok(client) = Client::new(&self.context.config).await {
            self.context.client = client;
        }
        None
    }

    fn path(&self, parameters: &[(&str, &str)]) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(T::selector(&self.context.config));
        query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
        format!("{}/{}?{}", T::API, T::PLURAL, query.finish())
    }
}
