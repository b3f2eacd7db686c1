//! Small HTTP servers that nobody can tie up.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::header::{CONTENT_TYPE, SERVER, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

use super::events::{Recorder, Subject};
use super::{Metrics, ProblemKind, Problems, describe};

/// Over the metrics port and all health checks.
const CONNECTIONS: usize = 512;
/// The request line and headers.
const HEAD_BYTES: usize = 16 << 10;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

/// The `Server` header, by which an agent's answer is told from kube-proxy's.
pub const SERVER_NAME: &str = "sluice";

pub type Response = http::Response<String>;

/// Answers a path.
pub trait Handler: Fn(&str) -> Response + Clone + Send + Sync + 'static {}

impl<F: Fn(&str) -> Response + Clone + Send + Sync + 'static> Handler for F {}

pub fn respond<B>(status: StatusCode, content_type: &'static str, body: B) -> http::Response<B> {
    let mut response = http::Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(SERVER, HeaderValue::from_static(SERVER_NAME));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// The answer to a health check.
pub fn verdict(healthy: bool, body: &serde_json::Value) -> Response {
    let status = if healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    respond(status, "application/json", format!("{body}\n"))
}

/// A server's place and purpose.
#[derive(Clone, Debug)]
pub struct Site {
    pub address: SocketAddr,
    /// A wildcard address stands for both families, as it does in kube-proxy's settings.
    pub dual_stack: bool,
    pub purpose: String,
    /// What an Event about a failed bind regards, and its reason.
    pub event: Option<(Subject, &'static str)>,
    pub hard_fail: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} for {purpose}")]
pub struct BindError {
    address: SocketAddr,
    purpose: String,
    source: io::Error,
}

#[derive(Clone)]
pub struct Servers {
    metrics: Arc<Metrics>,
    events: Recorder,
    connections: Arc<Connections>,
}

impl Servers {
    pub fn new(metrics: Arc<Metrics>, events: Recorder) -> Self {
        Self {
            metrics,
            events,
            connections: Arc::new(Connections::new(CONNECTIONS)),
        }
    }

    pub async fn serve(self, site: Site, handler: impl Handler) -> BindError {
        self.accept(site, |stream| self.admit(stream, handler.clone()))
            .await
    }

    /// Returns only if the site may not wait for its port.
    pub async fn accept(&self, site: Site, admit: impl Fn(TcpStream)) -> BindError {
        let listener = match self.bind_patiently(&site).await {
            Ok(listener) => listener,
            Err(error) => return error,
        };
        loop {
            match listener.accept().await {
                Ok((stream, _)) => admit(stream),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(RETRY / 10).await,
            }
        }
    }

    async fn bind_patiently(&self, site: &Site) -> Result<TcpListener, BindError> {
        let mut problems = Problems::new(&self.metrics, ProblemKind::Bind);
        loop {
            let error = match bind(site) {
                Ok(listener) => return Ok(listener),
                Err(source) => BindError {
                    address: site.address,
                    purpose: site.purpose.clone(),
                    source,
                },
            };
            if site.hard_fail {
                return Err(error);
            }
            let message = format!("{}; trying again every second", describe(&error));
            if problems.set(&(), [message.clone()])
                && let Some((subject, reason)) = &site.event
            {
                self.events.warn(subject.clone(), reason, message);
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    fn admit(&self, stream: TcpStream, handler: impl Handler) {
        let service = service_fn(move |request: http::Request<_>| {
            std::future::ready(Ok::<_, Infallible>(handler(request.uri().path())))
        });
        let mut http = http1();
        http.keep_alive(false).half_close(true);
        let connection = http.serve_connection(TokioIo::new(stream), service);
        self.connections
            .spawn(tokio::time::timeout(CONNECTION_TIME, connection));
    }
}

pub fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.max_buf_size(HEAD_BYTES);
    builder
}

/// Past the limit the oldest is closed, so that idle clients cannot shut a probe out.
pub struct Connections {
    limit: usize,
    open: Mutex<VecDeque<AbortHandle>>,
}

impl Connections {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            open: Mutex::default(),
        }
    }

    pub fn spawn(&self, connection: impl Future<Output: Send> + Send + 'static) {
        let mut open = self.open.lock().unwrap();
        open.retain(|connection| !connection.is_finished());
        open.push_back(tokio::spawn(connection).abort_handle());
        if open.len() > self.limit {
            open.pop_front().inspect(AbortHandle::abort);
        }
    }
}

fn bind(site: &Site) -> io::Result<TcpListener> {
    let both = site.dual_stack && site.address.ip().is_unspecified();
    let (socket, address) = match both.then(|| Socket::new(Domain::IPV6, Type::STREAM, None)) {
        Some(Ok(socket)) => (socket, (Ipv6Addr::UNSPECIFIED, site.address.port()).into()),
        _ => (
            Socket::new(Domain::for_address(site.address), Type::STREAM, None)?,
            site.address,
        ),
    };
    if address.is_ipv6() {
        socket.set_only_v6(!both)?;
        // A new address is tentative for a second or two.
        socket.set_freebind_v6(!site.dual_stack)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}
