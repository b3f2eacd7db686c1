//! Makes the requests that the engine's [`Watcher`] asks for, and decodes the answers for it.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Fuse, FutureExt};
use sluice_engine::event::Stamp;
use sluice_engine::problems::describe;
use sluice_engine::routing::ObjectName;
use sluice_engine::watch::{Cause, Event, Kind, List, Output, Reading, Request, Warning, Watcher};
use sluice_proto::kubernetes::{self, Object, WatchDecoder, WatchEvent};
use tokio::sync::mpsc;
use tokio::time::sleep_until;
use tracing::warn;

use super::client::{Client, Error, next_chunk};
use super::convert::{self, Resource};
use super::list;
use crate::config::Config;
use crate::observe::{Feed, Metrics};
use crate::queue::Queue;

/// Without a resource version, the list is a consistent one.
const STREAMING_LIST: &[(&str, &str)] = &[
    ("sendInitialEvents", "true"),
    ("resourceVersionMatch", "NotOlderThan"),
];

/// An annotation of a bookmark.
const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";

#[derive(Clone)]
pub struct Context {
    pub client: Client,
    pub config: Arc<Config>,
    pub queue: Queue,
    pub metrics: Arc<Metrics>,
    pub warnings: mpsc::Sender<(ObjectName, Warning)>,
}

struct Follower<T> {
    context: Context,
    feed: Feed,
    watcher: Watcher<T>,
}

pub async fn follow<T: Resource>(context: Context) {
    let kind = Kind {
        name: T::KIND,
        plural: T::PLURAL,
        optional: T::OPTIONAL,
    };
    let period = context.config.config_sync_period;
    let board = &context.metrics.board;
    let mut follower = Follower::<T> {
        watcher: Watcher::new(kind, period, board, fastrand::Rng::new(), Instant::now()),
        feed: context.metrics.feeds.feed(T::PLURAL),
        context,
    };
    loop {
        if let Err(error) = follower.request().await {
            let message = describe(&error);
            follower
                .watcher
                .fail(cause(&error), message, Instant::now());
        }
        follower.send().await;
    }
}

impl<T: Resource> Follower<T> {
    async fn request(&mut self) -> Result<(), Error> {
        let Context { client, config, .. } = &self.context;
        match self.watcher.request(Instant::now()) {
            Request::Wait(until) => sleep_until(until.into()).await,
            Request::Reload => client.reload().await,
            Request::Version => {
                let version = list::version::<T>(client, config).await?;
                self.watcher.take_version(&version, Instant::now());
            }
            Request::List => {
                let mut items = List::default();
                let take = |encoded: Bytes| {
                    if let Some(reading) = read(&encoded, config) {
                        self.watcher.take_item(&mut items, reading, &encoded);
                    }
                };
                let version = list::all::<T>(client, config, take).await?;
                self.watcher.take_list(items, version, Instant::now());
            }
            Request::Stream(length) => {
                // Every list begins this way.
                self.feed.lists.inc();
                self.watch(STREAMING_LIST, length).await?;
            }
            Request::Watch(version, length) => {
                self.watch(&[("resourceVersion", &version)], length).await?;
            }
        }
        Ok(())
    }

    async fn watch(&mut self, start: &[(&str, &str)], length: Duration) -> Result<(), Error> {
        let Context { client, config, .. } = self.context.clone();
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &length.as_secs().to_string()),
        ];
        let path = list::path::<T>(&config, &[&parameters, start].concat());
        let mut body = client.watch(&path).await?;
        self.watcher.note_open(Instant::now());
        let mut comparison = pin!(Fuse::terminated());
        let mut decoder = WatchDecoder::default();
        let mut begun = None;
        while let Some(deadline) = self.watcher.deadline() {
            let chunk = tokio::select! {
                // The watcher decides when silence has lasted too long.
                chunk = next_chunk(&mut body, Duration::MAX) => chunk?,
                () = sleep_until(deadline.into()) => {
                    if let Some(start) = self.watcher.wake(Instant::now()) {
                        comparison.set(list::compare::<T>(&client, &config, start).fuse());
                    }
                    self.send().await;
                    if self.watcher.deadline().is_none() {
                        client.leave_connection().await;
                    }
                    continue;
                }
                compared = &mut comparison => {
                    let compared = compared.map_err(|error| describe(&error));
                    self.watcher.take_comparison(compared, Instant::now());
                    continue;
                }
            };
            let Some(chunk) = chunk else {
                decoder.finish()?;
                self.watcher.note_end(Instant::now());
                break;
            };
            let now = Instant::now();
            decoder.push(&chunk);
            // An event counts from its first byte.
            while self.watcher.deadline().is_some()
                && let Some(event) = decoder.next_event()?
            {
                self.take(event, begun.take().unwrap_or(now))?;
                self.send().await;
            }
            if !decoder.is_empty() {
                begun.get_or_insert(now);
            }
            self.watcher.note_bytes(Instant::now());
        }
        Ok(())
    }

    fn take(&mut self, event: WatchEvent, received: Instant) -> Result<(), Error> {
        let event = match event {
            WatchEvent::Error(status) => return Err(status.into()),
            WatchEvent::Bookmark(encoded) => {
                let meta = kubernetes::decode::<Object>(encoded)?.metadata;
                match meta.annotation(INITIAL_EVENTS_END) {
                    Some(b"true") => Event::InitialEventsEnd(meta.resource_version),
                    _ => Event::Bookmark(meta.resource_version),
                }
            }
            WatchEvent::Deleted(encoded) => {
                let meta = kubernetes::decode::<Object>(encoded)?.metadata;
                let name = ObjectName::new(&meta.namespace, &meta.name);
                Event::Deletion(name, meta.resource_version)
            }
            WatchEvent::Added(encoded) | WatchEvent::Modified(encoded) => {
                let Some(reading) = read(&encoded, &self.context.config) else {
                    return Ok(());
                };
                Event::Object(reading, encoded)
            }
        };
        let stamp = Stamp {
            received,
            decoded: Instant::now(),
            trigger: None,
        };
        self.watcher.take_event(event, stamp);
        Ok(())
    }

    async fn send(&mut self) {
        while let Some(output) = self.watcher.output() {
            match output {
                Output::Change(change, event) => {
                    let update = T::UPDATE(change);
                    self.context.metrics.compatible.queued(&update);
                    self.context.queue.update(update, event).await;
                }
                // Events are a courtesy, and the log has it too.
                Output::Warning(name, warning) => {
                    drop(self.context.warnings.try_send((name, warning)))
                }
                Output::Current => self.feed.heard(),
                Output::Failed => self.feed.failed(),
                Output::Absent => self.feed.give_up(),
            }
        }
    }
}

fn read<T: Resource>(encoded: &Bytes, config: &Config) -> Option<Reading<T>> {
    convert::read(encoded.clone(), config)
        .inspect_err(|error| warn!("skipped a {} without a readable name: {error}", T::KIND))
        .ok()
}

fn cause(error: &Error) -> Cause {
    match error {
        Error::Refused {
            code, retry_after, ..
        } => Cause::Refused(code.as_u16(), *retry_after),
        Error::Broken(_) => Cause::Broken,
        Error::Unreadable(kubernetes::Error::Truncated) => Cause::Other,
        Error::Unreadable(_) => Cause::Garbage,
        _ => Cause::Other,
    }
}
