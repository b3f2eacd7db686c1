//! The way that all requests share: one HTTP/2 connection, or else a few of HTTP/1.1.

mod http1;
mod http2;
mod ping;

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use hyper::body::Incoming;
use sluice_client::connect::Connector;
use sluice_client::tls::Offer;
use tokio::sync::Mutex;
use tower::BoxError;

pub type Request = http::Request<Full<Bytes>>;

enum Protocol {
    Http1(http1::Pool),
    Http2(http2::Sender),
}

/// When it is dropped, its connections last until their answers have ended.
struct Session {
    connector: Arc<Connector>,
    protocol: Protocol,
}

impl Session {
    async fn open(connector: &Arc<Connector>) -> Result<Self, BoxError> {
        let connection = connector.connect(Offer::Http2OrHttp1).await?;
        let protocol = match connection.is_http2 {
            true => Protocol::Http2(http2::start(connection.stream).await?),
            false => Protocol::Http1(http1::Pool::start(connector, connection.stream).await?),
        };
        Ok(Self {
            connector: connector.clone(),
            protocol,
        })
    }

    /// A new token needs no new connection, but a new certificate or address does.
    fn serves(&self, connector: &Connector) -> bool {
        let is_closed = match &self.protocol {
            Protocol::Http1(pool) => pool.is_closed(),
            Protocol::Http2(sender) => sender.is_closed(),
        };
        !is_closed && self.connector.settings() == connector.settings()
    }

    async fn send(&self, request: Request) -> Result<Response<Incoming>, BoxError> {
        match &self.protocol {
            Protocol::Http1(pool) => pool.send(request).await,
            Protocol::Http2(sender) => Ok(sender.clone().send_request(request).await?),
        }
    }
}

/// The runtime that opens a connection also drives it, so only one runtime may use this.
#[derive(Default)]
pub struct Connections {
    /// Locked while a session is being opened, so that requests which come together share it.
    current: Mutex<Option<Arc<Session>>>,
}

impl Connections {
    /// The request may arrive twice. Each of the agent's can bear that.
    pub async fn send(
        &self,
        connector: &Arc<Connector>,
        request: Request,
    ) -> Result<Response<Incoming>, BoxError> {
        let (session, is_new) = self.session(connector).await?;
        let outcome = self.attempt(session, request.clone()).await;
        if outcome.is_ok() || is_new {
            return outcome;
        }
        // Often only a request shows that the server has closed a connection, or sent GOAWAY.
        let (session, _) = self.session(connector).await?;
        self.attempt(session, request).await
    }

    /// The next request connects anew, and may so reach another server behind the same address.
    pub async fn leave(&self) {
        self.current.lock().await.take();
    }

    async fn attempt(
        &self,
        session: Arc<Session>,
        request: Request,
    ) -> Result<Response<Incoming>, BoxError> {
        let outcome = session.send(request).await;
        let is_well = |response: &Response<_>| !response.status().is_server_error();
        if !outcome.as_ref().is_ok_and(is_well) {
            let mut current = self.current.lock().await;
            current.take_if(|current| Arc::ptr_eq(current, &session));
        }
        outcome
    }

    /// Also says whether the session is new.
    async fn session(&self, connector: &Arc<Connector>) -> Result<(Arc<Session>, bool), BoxError> {
        let mut current = self.current.lock().await;
        current.take_if(|session| !session.serves(connector));
        if let Some(session) = &*current {
            return Ok((session.clone(), false));
        }
        let session = Arc::new(Session::open(connector).await?);
        *current = Some(session.clone());
        Ok((session, true))
    }
}
