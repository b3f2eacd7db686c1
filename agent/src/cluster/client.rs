//! Requests to the API server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use prometheus::HistogramTimer;
use prost::Message;
use sluice_proto::kubernetes::{self, MEDIA_TYPE, Status};
use tokio::runtime::Handle;
use tower::BoxError;

use super::connections::{self, Connections};
use super::credentials::{self, Access, Credentials};
use super::transport::Transport;
use crate::config::Config;
use crate::observe::Requests;

/// The API server gives a request one minute itself.
pub const PATIENCE: Duration = Duration::from_secs(75);

/// The largest body that is read whole: an error, or the answer to a small question.
const SMALL_BODY_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Credentials(#[from] Arc<credentials::Error>),
    #[error("cannot make a request")]
    Request(#[from] http::Error),
    #[error("cannot reach the API server at {server}{}", cluster_ip_hint(server))]
    Unreachable { server: Uri, source: BoxError },
    #[error("the connection to the API server broke")]
    Broken(#[source] BoxError),
    #[error("the API server has been silent for {} s", .0.as_secs())]
    Silent(Duration),
    #[error("the API server answered {code}: {message}{}", status_hint(*code))]
    Refused {
        code: StatusCode,
        message: String,
        retry_after: Option<Duration>,
    },
    #[error(
        "the server at {0} answers only in JSON, and Sluice needs protobuf: give the API server's \
         own address, or have the relay pass the Accept header on"
    )]
    OnlyJson(Uri),
    #[error("cannot read the API server's answer")]
    Unreadable(#[from] kubernetes::Error),
}

/// The `kubernetes` Service is an IP address with the port 443.
fn cluster_ip_hint(server: &Uri) -> &'static str {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let default_port = server.port_u16().is_none_or(|port| port == 443);
    match default_port && host.parse::<std::net::IpAddr>().is_ok() {
        true => {
            " (if that is the cluster IP of the kubernetes Service, it only works once a proxy \
             runs: give the server's own address with --master)"
        }
        false => "",
    }
}

fn status_hint(code: StatusCode) -> &'static str {
    match code {
        StatusCode::UNAUTHORIZED => " (renew the token or the certificate; no restart is needed)",
        StatusCode::FORBIDDEN => " (bind the agent's user to the ClusterRole system:node-proxier)",
        _ => "",
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let code = u16::try_from(status.code).ok();
        let code = code.and_then(|code| StatusCode::from_u16(code).ok());
        let seconds = u64::try_from(status.details.retry_after_seconds).ok();
        Self::Refused {
            code: code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            message: status.message,
            retry_after: seconds.map(Duration::from_secs),
        }
    }
}

/// An answer, as it streams.
pub struct Body {
    incoming: Incoming,
    /// As in client-go, a request's time includes its body.
    timer: Option<HistogramTimer>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Get,
    Watch,
    Post,
}

/// Clones share their credentials and connections, and work on any thread. A process needs only one.
#[derive(Clone)]
pub struct Client {
    credentials: Credentials,
    server: Uri,
    connections: Arc<Connections>,
    /// Drives the connections. It also runs the watches, so that an event changes no thread.
    runtime: Handle,
    pub(super) requests: Requests,
}

impl Client {
    /// Reads the kubeconfig, and connects to nothing yet.
    pub async fn new(config: &Config) -> Result<Self, Error> {
        let (credentials, server) = Credentials::start(config).await.map_err(Arc::new)?;
        Ok(Self {
            credentials,
            server,
            connections: Arc::default(),
            runtime: Handle::current(),
            requests: Requests::default(),
        })
    }

    /// `None` until a plugin has given credentials.
    pub(super) fn current_access(&self) -> Option<Arc<Access>> {
        let access = tokio::task::unconstrained(self.credentials.access());
        access.now_or_never()?.ok()
    }

    /// The address at the start. It has no password.
    pub fn server(&self) -> &Uri {
        &self.server
    }

    /// After a failure: the token, the certificates or the server's address may have been replaced.
    pub(super) async fn reload(&self) {
        // A slow plugin must not hold up an attempt with credentials that may still be good.
        let _ = within(Duration::from_secs(1), self.credentials.reload()).await;
    }

    /// After a watch has hung: a relay may answer pings and pass nothing on.
    pub(super) async fn leave_connection(&self) {
        self.connections.leave().await;
    }

    /// Asks for protobuf, and returns the body as it streams.
    pub async fn get(&self, path: &str) -> Result<Body, Error> {
        let request = Request::get(path).header(ACCEPT, MEDIA_TYPE);
        self.send(request, Bytes::new(), Purpose::Get).await
    }

    pub(super) async fn watch(&self, path: &str) -> Result<Body, Error> {
        let request = Request::get(path).header(ACCEPT, MEDIA_TYPE);
        self.send(request, Bytes::new(), Purpose::Watch).await
    }

    pub async fn post(&self, path: &str, object: &serde_json::Value) -> Result<Bytes, Error> {
        let request = Request::post(path).header(CONTENT_TYPE, "application/json");
        let object = object.to_string().into();
        read_whole(self.send(request, object, Purpose::Post).await?).await
    }

    async fn send(
        &self,
        request: http::request::Builder,
        body: Bytes,
        purpose: Purpose,
    ) -> Result<Body, Error> {
        const AGENT: &str = concat!("sluice/", env!("CARGO_PKG_VERSION"));
        let request = request.header(USER_AGENT, AGENT).body(Full::new(body))?;
        let access = self.credentials.access().await?;
        let server = &access.transport.server;
        let host = server.authority().map_or("", |host| host.as_str());
        let method = request.method().clone();
        let timer = (purpose != Purpose::Watch).then(|| self.requests.timer(host, &method));
        let response = self.exchange(&access.transport, request).await;
        let status = response.as_ref().ok().map(Response::status);
        self.requests.count(host, &method, status);

        let response = response?.map(|incoming| Body { incoming, timer });
        if response.status() == StatusCode::UNAUTHORIZED {
            access.note_refusal();
        }
        if purpose != Purpose::Post && lacks_protobuf(&response) {
            return Err(Error::OnlyJson(server.clone()));
        }
        match response.status().is_success() {
            true => Ok(response.into_body()),
            false => Err(refusal(response).await),
        }
    }

    async fn exchange(
        &self,
        transport: &Transport,
        request: connections::Request,
    ) -> Result<Response<Incoming>, Error> {
        let request = transport.complete(request).await;
        let connector = transport.connector.clone();
        let connections = self.connections.clone();
        let exchange = self.runtime.spawn(async move {
            let outcome = within(PATIENCE, connections.send(&connector, request)).await;
            if outcome.is_err() {
                connections.leave().await;
            }
            outcome
        });
        let outcome = exchange.await.map_err(|e| Error::Broken(e.into()))??;
        outcome.map_err(|source| Error::Unreachable {
            server: transport.server.clone(),
            source,
        })
    }
}

/// A server either says that it has no protobuf, or answers in JSON regardless.
fn lacks_protobuf(response: &Response<Body>) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE);
    let is_json = media_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    let status = response.status();
    status == StatusCode::NOT_ACCEPTABLE || (status.is_success() && is_json)
}

async fn refusal(response: Response<Body>) -> Error {
    let (head, body) = response.into_parts();
    let seconds = head.headers.get(RETRY_AFTER);
    let seconds = seconds.and_then(|value| value.to_str().ok()?.parse().ok());
    // A proxy in between answers in a format of its own.
    let object = read_whole(body).await.ok();
    let object = object.and_then(|body| kubernetes::unwrap(body).ok());
    let status = object.and_then(|object| Status::decode(object).ok());
    Error::Refused {
        code: head.status,
        message: status.map_or_else(|| "no details".to_owned(), |status| status.message),
        retry_after: seconds.map(Duration::from_secs),
    }
}

pub async fn read_whole(body: Body) -> Result<Bytes, Error> {
    let whole = Limited::new(body.incoming, SMALL_BODY_BYTES).collect();
    let whole = within(PATIENCE, whole).await;
    drop(body.timer);
    Ok(whole?.map_err(Error::Broken)?.to_bytes())
}

/// The next bytes of a body, or `None` at its end.
pub async fn next_chunk(body: &mut Body, patience: Duration) -> Result<Option<Bytes>, Error> {
    let frame = within(patience, body.incoming.frame()).await?.transpose();
    let frame = frame.map_err(|error| Error::Broken(error.into()))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.map_err(|_| Error::Silent(limit))
}
