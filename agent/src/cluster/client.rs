//! Requests to the API server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
pub use hyper::body::Incoming as Body;
use prost::Message;
use sluice_proto::kubernetes::{self, MEDIA_TYPE, Status};
use tower::{BoxError, ServiceExt};

use super::credentials::{self, Credentials};
use crate::config::Config;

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

/// Clones share their credentials, and work on any thread. A process needs only one.
#[derive(Clone)]
pub struct Client {
    credentials: Credentials,
    server: Uri,
    is_pooled: bool,
}

impl Client {
    /// Reads the kubeconfig, and connects to nothing yet.
    pub async fn new(config: &Config) -> Result<Self, Error> {
        let (credentials, server) = Credentials::start(config).await.map_err(Arc::new)?;
        Ok(Self {
            credentials,
            server,
            is_pooled: false,
        })
    }

    /// Uses connections again, which is only for the thread of the watches.
    pub(super) fn pooled(self) -> Self {
        Self {
            is_pooled: true,
            ..self
        }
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

    /// Asks for protobuf, and returns the body as it streams.
    pub async fn get(&self, path: &str) -> Result<Body, Error> {
        let request = Request::get(path).header(ACCEPT, MEDIA_TYPE);
        self.send(request, Bytes::new()).await
    }

    pub async fn post(&self, path: &str, object: &serde_json::Value) -> Result<Bytes, Error> {
        let request = Request::post(path).header(CONTENT_TYPE, "application/json");
        let body = self.send(request, object.to_string().into()).await?;
        read_whole(body).await
    }

    async fn send(&self, request: http::request::Builder, body: Bytes) -> Result<Body, Error> {
        const AGENT: &str = concat!("sluice/", env!("CARGO_PKG_VERSION"));
        let request = request.header(USER_AGENT, AGENT).body(Full::new(body))?;
        let access = self.credentials.access().await?;
        let service = match self.is_pooled {
            true => access.transport.pooled.clone(),
            false => access.transport.unpooled.clone(),
        };
        let response = within(PATIENCE, service.oneshot(request)).await?;
        let response = response.map_err(|source| Error::Unreachable {
            server: access.transport.server.clone(),
            source,
        })?;
        if response.status() == StatusCode::UNAUTHORIZED {
            access.note_refusal();
        }
        match response.status().is_success() {
            true => Ok(response.into_body()),
            false => Err(refusal(response).await),
        }
    }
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
    let body = within(PATIENCE, Limited::new(body, SMALL_BODY_BYTES).collect()).await?;
    Ok(body.map_err(Error::Broken)?.to_bytes())
}

/// The next bytes of a body, or `None` at its end.
pub async fn next_chunk(body: &mut Body, patience: Duration) -> Result<Option<Bytes>, Error> {
    let frame = within(patience, body.frame()).await?.transpose();
    let frame = frame.map_err(|error| Error::Broken(error.into()))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(limit, work).await;
    outcome.map_err(|_| Error::Silent(limit))
}
