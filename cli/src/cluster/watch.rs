//! Watches, with each event stamped by the plugin's clock: Kubernetes stamps whole seconds.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{AsyncBufReadExt, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use kube::api::{WatchEvent, WatchParams};
use kube::core::Request;
use tokio::sync::mpsc;

use super::pod::Pod;
use super::service::Service;
use super::slice::Slice;
use super::{Cluster, Kind, Selection, access};
use crate::clock::Clock;
use crate::error::{Error, Result};

/// A watch that outlasts this has lost its connection.
const WATCH_SECONDS: u32 = 60;
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Update<T> {
    Put(T),
    /// With its last state.
    Deleted(T),
    /// The watch broke. What happened meanwhile comes late, and steps may be missing.
    Interrupted(String),
    /// It runs again, and begins with what it had missed.
    Resumed,
}

impl<T> Update<T> {
    fn convert<U: From<T>>(self) -> Update<U> {
        match self {
            Self::Put(object) => Update::Put(object.into()),
            Self::Deleted(object) => Update::Deleted(object.into()),
            Self::Interrupted(why) => Update::Interrupted(why),
            Self::Resumed => Update::Resumed,
        }
    }
}

pub type Updates<T> = BoxStream<'static, (Timestamp, T)>;

impl Cluster {
    /// Lists objects, and follows them from there until the stream is dropped.
    pub async fn watch<K: Kind>(
        &self,
        selection: Selection,
        clock: Clock,
    ) -> Result<(Vec<K>, Updates<Update<K>>)> {
        let (objects, version) = self.read_with_version::<K, K>(&selection).await?;
        // Unbounded, because waiting for the reader would falsify the stamps.
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let mut watcher = Watcher {
            cluster: self.clone(),
            known: objects.iter().map(|o| (o.name_any(), o.clone())).collect(),
            selection,
            version,
            clock,
            sender: sender.clone(),
        };
        // The first is opened here, so that a missing permission ends the command.
        let first = watcher.open().await?;
        tokio::spawn(async move {
            tokio::select! {
                () = watcher.run(first) => {}
                () = sender.closed() => {}
            }
        });
        let updates = stream::poll_fn(move |context| receiver.poll_recv(context));
        Ok((objects, updates.boxed()))
    }
}

struct Watcher<K> {
    cluster: Cluster,
    selection: Selection,
    known: HashMap<String, K>,
    version: String,
    clock: Clock,
    sender: mpsc::UnboundedSender<(Timestamp, Update<K>)>,
}

type Events<K> = BoxStream<'static, kube::Result<WatchEvent<K>>>;

impl<K: Kind> Watcher<K> {
    async fn run(&mut self, first: Events<K>) {
        let mut outcome = self.read(first).await;
        let mut told = false;
        loop {
            let expired = outcome.as_ref().is_err_and(|error| error.is_status(410));
            if let Err(error) = outcome {
                if !std::mem::replace(&mut told, true) {
                    self.tell(Update::Interrupted(error.to_string()));
                }
                tokio::time::sleep(RETRY).await;
            }
            outcome = async {
                if expired {
                    self.list_again().await?;
                }
                let events = self.open().await?;
                if std::mem::take(&mut told) {
                    self.tell(Update::Resumed);
                }
                self.read(events).await
            }
            .await;
        }
    }

    async fn open(&mut self) -> Result<Events<K>> {
        let mut parameters = WatchParams::default().timeout(WATCH_SECONDS);
        parameters.label_selector = self.selection.labels.clone();
        parameters.field_selector = self.selection.fields.clone();
        let (cluster, namespace) = (&self.cluster, self.selection.namespace.as_deref());
        let request = Request::new(K::url_path(&(), namespace)).watch(&parameters, &self.version);
        let open = async {
            let request = request.map_err(kube::Error::BuildRequest)?;
            // Unlike `request_events`, this reports a refusal at once.
            cluster.client.request_stream(request).await
        };
        let access = access::<K>("watch", namespace);
        let body = cluster.attempt(access, open).await?;
        let parse = |line: std::io::Result<String>| {
            let line = line.map_err(kube::Error::ReadEvents)?;
            serde_json::from_str(&line).map_err(kube::Error::SerdeError)
        };
        Ok(body.lines().map(parse).boxed())
    }

    async fn read(&mut self, mut events: Events<K>) -> Result<()> {
        let access = access::<K>("watch", self.selection.namespace.as_deref());
        let failed = |error| Error::from_kube(access.clone(), error);
        let limit = Duration::from_secs(WATCH_SECONDS.into()) + self.cluster.patience;
        let mut overdue = pin!(tokio::time::sleep(limit));
        loop {
            let event = tokio::select! {
                event = events.next() => event.transpose().map_err(failed)?,
                () = &mut overdue => return Err(Error::Silent(limit)),
            };
            match event {
                None => return Ok(()),
                Some(WatchEvent::Error(status)) => return Err(failed(kube::Error::Api(status))),
                Some(WatchEvent::Bookmark(mark)) => self.version = mark.metadata.resource_version,
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                    self.version = object.resource_version().unwrap_or_default();
                    self.known.insert(object.name_any(), object.clone());
                    self.tell(Update::Put(object));
                }
                Some(WatchEvent::Deleted(object)) => {
                    self.version = object.resource_version().unwrap_or_default();
                    self.known.remove(&object.name_any());
                    self.tell(Update::Deleted(object));
                }
            }
        }
    }

    async fn list_again(&mut self) -> Result<()> {
        let (objects, version) = self
            .cluster
            .read_with_version::<K, K>(&self.selection)
            .await?;
        let now = objects.iter().map(|o| (o.name_any(), o.clone())).collect();
        let before = std::mem::replace(&mut self.known, now);
        for (name, old) in &before {
            let new = self.known.get(name);
            if new.is_none_or(|new| new.uid() != old.uid()) {
                self.tell(Update::Deleted(old.clone()));
            }
        }
        for object in objects {
            let old = before.get(&object.name_any());
            if old.is_none_or(|old| old.resource_version() != object.resource_version()) {
                self.tell(Update::Put(object));
            }
        }
        self.version = version;
        Ok(())
    }

    fn tell(&self, update: Update<K>) {
        // Without a reader, the task is about to end.
        let _ = self.sender.send((self.clock.now(), update));
    }
}

/// Something that happened to a Service's pods or slices.
#[derive(Clone, Debug, PartialEq)]
pub enum ServiceUpdate {
    Pod(Update<Pod>),
    Slice(Update<Slice>),
    /// About any pod in the namespace. Kubelets drop Events that come too often.
    Event {
        uid: String,
        message: String,
    },
}

/// A Service's pods and slices as they were, and all that happens to them afterwards.
pub struct ServiceWatch {
    pub pods: Vec<Pod>,
    pub slices: Vec<Slice>,
    pub updates: Updates<ServiceUpdate>,
}

impl ServiceWatch {
    /// It keeps to the selector that the Service has now. `events` selects pods' Events by field.
    pub async fn start(
        cluster: &Cluster,
        service: &Service,
        events: &str,
        clock: Clock,
    ) -> Result<Self> {
        let (slices, updates) = cluster
            .watch::<EndpointSlice>(service.slices(), clock)
            .await?;
        let updates = updates.map(|(at, update)| (at, ServiceUpdate::Slice(update.convert())));
        let mut streams = vec![updates.boxed()];
        let mut pods = Vec::new();
        if let Some(selection) = service.pods() {
            let (listed, updates) = cluster.watch::<core::Pod>(selection, clock).await?;
            pods.extend(listed.into_iter().map(Pod::from));
            let updates = updates.map(|(at, update)| (at, ServiceUpdate::Pod(update.convert())));
            streams.push(updates.boxed());

            let fields = format!("involvedObject.kind=Pod,{events}");
            let (_, updates) = cluster.watch(service.here().fields(fields), clock).await?;
            let updates = updates.filter_map(async |(at, update)| Some((at, event(update)?)));
            streams.push(updates.boxed());
        }
        Ok(Self {
            pods,
            slices: slices.into_iter().map(Slice::from).collect(),
            updates: stream::select_all(streams).boxed(),
        })
    }
}

fn event(update: Update<core::Event>) -> Option<ServiceUpdate> {
    let Update::Put(event) = update else {
        return None;
    };
    Some(ServiceUpdate::Event {
        uid: event.involved_object.uid?,
        message: event.message.unwrap_or_default().trim().to_owned(),
    })
}
