//! HTTP/1.1, for a server or a relay that offers nothing else: a connection for each open request.
//!
//! It has no pings, so one more connection asks `OPTIONS *`. An API server answers that without
//! credentials, queue or audit record, and any answer of a relay's own will do too.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Method, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use sluice_client::connect::{Connector, Stream};
use sluice_client::tls::Offer;
use tokio::sync::watch;
use tower::BoxError;
use tracing::warn;

use super::{Request, ping};

type Sender = SendRequest<Full<Bytes>>;

pub struct Pool {
    connector: Arc<Connector>,
    /// Of connections that are idle, or will be when their answer has ended.
    senders: Mutex<Vec<Sender>>,
    /// The task that pings has the other end, and drops it when a ping goes unanswered.
    alive: watch::Receiver<()>,
}

impl Pool {
    pub async fn start(connector: &Arc<Connector>, stream: Stream) -> Result<Self, BoxError> {
        let (vouching, alive) = watch::channel(());
        let pool = Self {
            connector: connector.clone(),
            senders: Mutex::default(),
            alive,
        };
        let mut first = handshake(stream, pool.hang()).await?;
        first.ready().await?;
        pool.senders().push(first);
        let connector = connector.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = vouching.closed() => {}
                () = ping_until_silence(&connector) => {
                    warn!("the API server does not answer a ping, so its connections are closed");
                }
            }
        });
        Ok(pool)
    }

    pub fn is_closed(&self) -> bool {
        self.alive.has_changed().is_err()
    }

    pub async fn send(&self, mut request: Request) -> Result<Response<Incoming>, BoxError> {
        let url = std::mem::take(request.uri_mut());
        if let Some(authority) = url.authority() {
            let host = HeaderValue::try_from(authority.as_str())?;
            request.headers_mut().insert(HOST, host);
        }
        if let Some(path) = url.path_and_query() {
            *request.uri_mut() = path.clone().into();
        }
        let mut sender = match self.take_idle() {
            Some(sender) => sender,
            None => connect(&self.connector, self.hang()).await?,
        };
        let response = sender.send_request(request).await?;
        self.senders().push(sender);
        Ok(response)
    }

    /// Closes the other idle ones.
    fn take_idle(&self) -> Option<Sender> {
        let mut senders = self.senders();
        senders.retain(|sender| !sender.is_closed());
        senders.extract_if(.., |sender| sender.is_ready()).last()
    }

    fn senders(&self) -> MutexGuard<'_, Vec<Sender>> {
        self.senders.lock().expect("a panic ends the process")
    }

    /// Ends when a ping has gone unanswered. Pings go on for as long as this is kept.
    fn hang(&self) -> impl Future<Output = ()> + use<> {
        let mut alive = self.alive.clone();
        async move { while alive.changed().await.is_ok() {} }
    }
}

async fn connect(
    connector: &Connector,
    end: impl Future<Output = ()> + Send + 'static,
) -> Result<Sender, BoxError> {
    let connection = connector.connect(Offer::Http1).await?;
    Ok(handshake(connection.stream, end).await?)
}

/// The connection is closed at `end`, if not before.
async fn handshake(
    stream: Stream,
    end: impl Future<Output = ()> + Send + 'static,
) -> hyper::Result<Sender> {
    let (sender, connection) = Builder::new()
        // A list would grow the buffer to 400 KiB, which the watch after it would keep.
        .max_buf_size(32 << 10)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(async move {
        tokio::select! {
            _ = connection => {}
            () = end => {}
        }
    });
    Ok(sender)
}

/// The first ping goes at once. Its connection is kept, so that it hangs when those of its age do.
async fn ping_until_silence(connector: &Connector) {
    let mut kept = None;
    loop {
        let deadline = Instant::now() + ping::TIMEOUT;
        kept = tokio::select! {
            biased;
            // A connection that is refused or closed says nothing about the others.
            outcome = ping_once(connector, kept) => outcome.ok(),
            () = ping::sleep_until(deadline) => return,
        };
        tokio::time::sleep(ping::INTERVAL).await;
    }
}

async fn ping_once(connector: &Connector, kept: Option<Sender>) -> Result<Sender, BoxError> {
    let mut sender = match kept.filter(Sender::is_ready) {
        Some(sender) => sender,
        None => connect(connector, std::future::pending()).await?,
    };
    let request = http::Request::builder()
        .method(Method::OPTIONS)
        .uri(Uri::from_static("*"))
        .header(HOST, connector.settings().server().to_string())
        .body(Full::default())?;
    let mut body = sender.send_request(request).await?.into_body();
    while body.frame().await.transpose()?.is_some() {}
    Ok(sender)
}
