//! Connections to the API server. `kube` supplies credentials and TLS.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use prost::Message;
use sluice_proto::kubernetes::{self, MEDIA_TYPE, Status};
use tower::{BoxError, ServiceBuilder};

use crate::config::Config;

/// The API server gives a request one minute itself.
pub const PATIENCE: Duration = Duration::from_secs(75);

/// The largest body that is read whole: an error, or the answer to a small question.
const SMALL_BODY_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error(
        "there is no API server to talk to: give --kubeconfig, --master or \
         clientConnection.kubeconfig, or run in a pod with a service account"
    )]
    Unconfigured(#[source] kube::config::InClusterError),
    #[error("cannot use the API server's address or the credentials")]
    Setup(#[source] BoxError),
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

impl Error {
    pub fn code(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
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

#[derive(Clone)]
pub struct Client {
    inner: kube::Client,
    server: Uri,
}

impl Client {
    /// Reads the credentials, and connects to nothing yet.
    ///
    /// The user's own `~/.kube/config` is never consulted.
    pub async fn new(config: &Config) -> Result<Self, Error> {
        let master = config.master.as_deref().map(str::parse::<Uri>).transpose();
        let master = master.map_err(|error| Error::Setup(error.into()))?;
        let mut settings = match (&config.kubeconfig, &master) {
            (Some(path), _) => {
                let (file, options) = (Kubeconfig::read_from(path)?, KubeConfigOptions::default());
                kube::Config::from_custom_kubeconfig(file, &options).await?
            }
            (None, Some(master)) => {
                kube::Config::incluster().unwrap_or_else(|_| kube::Config::new(master.clone()))
            }
            (None, None) => kube::Config::incluster().map_err(Error::Unconfigured)?,
        };
        settings.cluster_url = master.unwrap_or(settings.cluster_url);
        Ok(Self {
            inner: connect(&settings).map_err(|error| Error::Setup(error.into()))?,
            server: settings.cluster_url,
        })
    }

    pub fn server(&self) -> &Uri {
        &self.server
    }

    /// Asks for protobuf, and returns the body as it streams.
    pub async fn get(&self, path: &str) -> Result<Body, Error> {
        let request = Request::get(path).header(ACCEPT, MEDIA_TYPE);
        self.send(request, Body::empty()).await
    }

    pub async fn post(&self, path: &str, object: &serde_json::Value) -> Result<Bytes, Error> {
        let request = Request::post(path).header(CONTENT_TYPE, "application/json");
        read_whole(
            self.send(request, object.to_string().into_bytes().into())
                .await?,
        )
        .await
    }

    async fn send(&self, request: http::request::Builder, body: Body) -> Result<Body, Error> {
        const AGENT: &str = concat!("sluice/", env!("CARGO_PKG_VERSION"));
        let request = request.header(USER_AGENT, AGENT).body(body);
        let request = request.map_err(|error| Error::Setup(error.into()))?;
        let response = within(PATIENCE, self.inner.send(request)).await?;
        let response = response.map_err(|error| Error::Unreachable {
            server: self.server.clone(),
            source: match error {
                // Its own message would repeat that of its source.
                kube::Error::Service(source) => source,
                other => other.into(),
            },
        })?;
        match response.status().is_success() {
            true => Ok(response.into_body()),
            false => Err(refusal(response).await),
        }
    }
}

/// `kube`'s own connector has no keepalive, and would wait minutes on a dead peer.
fn connect(settings: &kube::Config) -> Result<kube::Client, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    tcp.set_keepalive(Some(Duration::from_secs(5)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(2)));
    tcp.set_keepalive_retries(Some(3));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(11)));
    let https = settings.rustls_https_connector_with_connector(tcp)?;
    let mut http = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    // A list would grow the buffer to 400 KiB, which the watch after it would keep.
    http.http1_max_buf_size(32 << 10).pool_max_idle_per_host(1);
    let service = ServiceBuilder::new()
        .layer(settings.base_uri_layer())
        .option_layer(settings.auth_layer()?)
        .layer(settings.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http.build(https));
    Ok(kube::Client::new(service, "default"))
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
