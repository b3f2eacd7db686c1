//! Keeps the credentials current, on a thread of their own: reading files and running a plugin block.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use http::Uri;
use sluice_client::Caller;
use sluice_client::credentials::{self, Cache, digest};
use tokio::sync::{oneshot, watch};
use tracing::warn;

use super::kubeconfig::{self, Source};
use super::transport::Transport;
use crate::config::Config;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] kubeconfig::Error),
    #[error(transparent)]
    Issuer(#[from] credentials::Error),
    #[error("cannot start the thread that reads the credentials")]
    Thread(#[from] io::Error),
}

/// `None` until a plugin's first run has ended. An error never replaces a transport.
type Current = Option<Result<Arc<Access>, Arc<Error>>>;

/// The way to the API server with the credentials of the moment.
pub struct Access {
    pub transport: Transport,
    is_refused: Arc<AtomicBool>,
}

impl Access {
    /// After a 401. However many requests get one, a plugin runs once more.
    pub fn note_refusal(&self) {
        self.is_refused.store(true, Ordering::Relaxed);
    }
}

/// The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Credentials {
    current: watch::Receiver<Current>,
    /// The thread drops each sender once it has reloaded.
    reloads: mpsc::SyncSender<oneshot::Sender<()>>,
}

impl Credentials {
    /// Reads the files, and does not wait for a plugin. Also returns the server's address.
    pub async fn start(config: &Config) -> Result<(Self, Uri), Error> {
        let (publisher, current) = watch::channel(None);
        let (reloads, requests) = mpsc::sync_channel(8);
        let (started, outcome) = oneshot::channel();
        let mut loader = Loader {
            source: Source::new(config),
            publisher,
            digest: None,
            cache: Cache::new(Caller::Agent),
            is_refused: Arc::default(),
            last_warning: None,
        };
        let work = move || {
            let server = loader.begin();
            let is_usable = server.is_ok();
            if started.send(server).is_ok() && is_usable {
                loader.serve(&requests);
            }
        };
        thread::Builder::new()
            .name("credentials".into())
            .spawn(work)?;
        let server = outcome.await.map_err(io::Error::other)??;
        Ok((Self { current, reloads }, server))
    }

    /// Waits only for a plugin's first run.
    pub async fn access(&self) -> Result<Arc<Access>, Arc<Error>> {
        let mut current = self.current.clone();
        let current = current.wait_for(Option::is_some).await;
        let current = current.ok().and_then(|current| current.clone());
        current.expect("the thread outlives its clients")
    }

    /// Has the files read again.
    pub async fn reload(&self) {
        let (done, finished) = oneshot::channel();
        // If the queue is full, a reload is due anyway.
        let _ = self.reloads.try_send(done);
        let _ = finished.await;
    }
}

struct Loader {
    source: Source,
    publisher: watch::Sender<Current>,
    /// Of the settings behind the published transport.
    digest: Option<u64>,
    cache: Cache,
    is_refused: Arc<AtomicBool>,
    last_warning: Option<String>,
}

impl Loader {
    fn begin(&mut self) -> Result<Uri, Error> {
        let settings = self.source.read()?;
        let server = settings.config.cluster_url.clone();
        if !settings.needs_issuer() {
            self.publish(settings.config)?;
        }
        Ok(server)
    }

    fn serve(mut self, requests: &mpsc::Receiver<oneshot::Sender<()>>) {
        if self.digest.is_none() {
            self.reload();
        }
        loop {
            let request = requests.recv_timeout(self.cache.time_to_reload());
            if matches!(request, Err(mpsc::RecvTimeoutError::Disconnected)) {
                return;
            }
            let waiting: Vec<_> = request.into_iter().chain(requests.try_iter()).collect();
            self.reload();
            drop(waiting);
        }
    }

    fn reload(&mut self) {
        let Err(error) = self.load() else {
            self.last_warning = None;
            return;
        };
        let has_transport = matches!(*self.publisher.borrow(), Some(Ok(_)));
        if !has_transport {
            self.publisher.send_replace(Some(Err(Arc::new(error))));
            return;
        }
        let warning = format!("keeping the last credentials: {error}");
        if self.last_warning.as_ref() != Some(&warning) {
            warn!("{warning}");
        }
        self.last_warning = Some(warning);
    }

    fn load(&mut self) -> Result<(), Error> {
        let settings = self.source.read()?;
        let is_refused = self.is_refused.load(Ordering::Relaxed);
        let completed = self.cache.complete(settings, is_refused)?;
        if let Some(warning) = completed.warning {
            warn!("{warning}");
        }
        if completed.is_new {
            // A late 401 for the old credentials says nothing about the new ones.
            self.is_refused = Arc::default();
            self.digest = None;
        }
        self.publish(completed.config)
    }

    fn publish(&mut self, settings: kube::Config) -> Result<(), Error> {
        let digest = Some(digest(&settings));
        if digest == self.digest {
            return Ok(());
        }
        let transport =
            Transport::new(settings).map_err(|error| self.source.blame(error.to_string()))?;
        let access = Access {
            transport,
            is_refused: self.is_refused.clone(),
        };
        self.publisher.send_replace(Some(Ok(Arc::new(access))));
        self.digest = digest;
        Ok(())
    }
}
