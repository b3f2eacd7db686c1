//! Keeps the credentials current, on a thread of their own: reading files and running a plugin block.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig};
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use tracing::warn;

use super::kubeconfig::{self, Source};
use super::plugin::{self, Status};
use super::transport::Transport;
use crate::config::Config;

/// How often the files are read again. A service account's token is replaced minutes before it expires.
const RELOAD_PERIOD: Duration = Duration::from_secs(60);

/// The least time between two runs of a plugin.
const PLUGIN_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] kubeconfig::Error),
    #[error(transparent)]
    Plugin(#[from] plugin::Error),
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
            issued: None,
            is_refused: Arc::default(),
            last_run: None,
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

    /// Has the files read again, and idle connections dropped.
    pub async fn reload(&self) {
        let (done, finished) = oneshot::channel();
        // If the queue is full, a reload is due anyway.
        let _ = self.reloads.try_send(done);
        let _ = finished.await;
    }
}

/// What a plugin has printed.
struct Issued {
    /// The `exec` section that ran.
    exec: Value,
    status: Status,
    renewal: Option<Instant>,
}

struct Loader {
    source: Source,
    publisher: watch::Sender<Current>,
    /// Of the settings behind the published transport.
    digest: Option<u64>,
    issued: Option<Issued>,
    is_refused: Arc<AtomicBool>,
    last_run: Option<Instant>,
    last_warning: Option<String>,
}

impl Loader {
    fn begin(&mut self) -> Result<Uri, Error> {
        let settings = self.source.read()?;
        let server = settings.cluster_url.clone();
        if settings.auth_info.exec.is_none() {
            self.publish(settings)?;
        }
        Ok(server)
    }

    fn serve(mut self, requests: &mpsc::Receiver<oneshot::Sender<()>>) {
        if self.digest.is_none() {
            self.reload();
        }
        loop {
            let request = requests.recv_timeout(self.time_to_reload());
            if matches!(request, Err(mpsc::RecvTimeoutError::Disconnected)) {
                return;
            }
            let waiting: Vec<_> = request.into_iter().chain(requests.try_iter()).collect();
            if !waiting.is_empty() {
                // A request has failed, so an idle connection may be dead too.
                self.digest = None;
            }
            self.reload();
        }
    }

    /// A renewal that lies in the past has failed, and waits for the next period.
    fn time_to_reload(&self) -> Duration {
        let renewal = self.issued.as_ref().and_then(|issued| issued.renewal);
        let left = renewal.and_then(|renewal| renewal.checked_duration_since(Instant::now()));
        left.map_or(RELOAD_PERIOD, |left| left.min(RELOAD_PERIOD))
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
        let mut settings = self.source.read()?;
        match settings.auth_info.exec.take() {
            Some(exec) => fill_in(&mut settings.auth_info, self.issue(&exec)?),
            None => self.issued = None,
        }
        self.publish(settings)
    }

    /// Runs the plugin, unless what it last printed is still good.
    fn issue(&mut self, exec: &ExecConfig) -> Result<&Status, Error> {
        let is_good = self.issued.as_ref().is_some_and(|issued| {
            let is_due = issued.renewal.is_some_and(|at| at <= Instant::now());
            issued.exec == json!(exec) && !is_due && !self.is_refused.load(Ordering::Relaxed)
        });
        if !is_good {
            if let Some(last_run) = self.last_run {
                thread::sleep(PLUGIN_PAUSE.saturating_sub(last_run.elapsed()));
            }
            let status = plugin::run(exec, plugin::TIME_LIMIT);
            self.last_run = Some(Instant::now());
            self.keep(exec, status?);
        }
        Ok(&self.issued.as_ref().expect("it was just kept").status)
    }

    fn keep(&mut self, exec: &ExecConfig, status: Status) {
        let previous = self.issued.take();
        let previous = previous.and_then(|issued| issued.status.expiration_timestamp);
        let expiry = status.expiration_timestamp;
        let delay = expiry.and_then(|expiry| renewal_delay(Timestamp::now(), expiry, previous));
        self.issued = Some(Issued {
            exec: json!(exec),
            status,
            renewal: delay.and_then(|delay| Instant::now().checked_add(delay)),
        });
        // A late 401 for the old credentials says nothing about the new ones.
        self.is_refused = Arc::default();
        self.digest = None;
    }

    fn publish(&mut self, settings: kube::Config) -> Result<(), Error> {
        let digest = Some(digest(&settings));
        if digest == self.digest {
            return Ok(());
        }
        let transport = Transport::new(settings).map_err(|problem| self.source.blame(problem))?;
        let access = Access {
            transport,
            is_refused: self.is_refused.clone(),
        };
        self.publisher.send_replace(Some(Ok(Arc::new(access))));
        self.digest = digest;
        Ok(())
    }
}

fn fill_in(user: &mut AuthInfo, status: &Status) {
    user.token = status.token.clone().map(Into::into);
    if let (Some(certificate), Some(key)) =
        (&status.client_certificate_data, &status.client_key_data)
    {
        user.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
        user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
    }
}

fn digest(settings: &kube::Config) -> u64 {
    let mut hasher = DefaultHasher::new();
    settings.cluster_url.hash(&mut hasher);
    settings.root_cert.hash(&mut hasher);
    settings.accept_invalid_certs.hash(&mut hasher);
    settings.tls_server_name.hash(&mut hasher);
    json!(settings.auth_info).to_string().hash(&mut hasher);
    hasher.finish()
}

/// Credentials are renewed a little before they expire, so that no request waits for the plugin.
///
/// `None` if they have expired by this node's clock, which may be wrong: a 401 will tell.
fn renewal_delay(
    now: Timestamp,
    expiry: Timestamp,
    previous_expiry: Option<Timestamp>,
) -> Option<Duration> {
    let life = Duration::try_from(expiry.duration_since(now)).ok()?;
    // A plugin with a cache has nothing new until then.
    if previous_expiry == Some(expiry) {
        return Some(life);
    }
    Some(life - plugin::TIME_LIMIT.min(life / 5))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_renewed_shortly_before_they_expire() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (expiry, previous, delay) in [
            (1000, None, Some(870)),
            (110, Some(102), Some(8)),
            (110, Some(110), Some(10)),
            (90, None, None),
        ] {
            let found = renewal_delay(at(100), at(expiry), previous.map(at));
            assert_eq!(found, delay.map(Duration::from_secs), "{expiry}");
        }
    }
}
