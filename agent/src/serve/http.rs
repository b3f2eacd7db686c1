//! Small HTTP servers that nobody can tie up.

mod connections;
mod listener;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_TYPE, SERVER, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use sluice_engine::routing::ObjectName;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tracing::info;

pub use connections::Connections;
pub use listener::Listener;

use super::events::{Recorder, Subject};
use crate::descriptors::{self, Place, Shares, Use};
use sluice_engine::problems::Board;
use sluice_engine::problems::{ProblemKind, Problems, describe};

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

impl Site {
    /// A Service's port waits until it is free. `reason` is that of the Event which says so.
    pub fn of_service(
        address: SocketAddr,
        service: &ObjectName,
        port: &str,
        reason: &'static str,
    ) -> Self {
        Self {
            address,
            dual_stack: false,
            purpose: format!("the {port} of Service {service}"),
            event: Some((Subject::Service(service.clone()), reason)),
            hard_fail: false,
        }
    }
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
    pub board: Arc<Board>,
    events: Recorder,
    /// Over the metrics port and all health checks.
    connections: Arc<Mutex<Connections>>,
}

impl Servers {
    pub fn new(board: Arc<Board>, events: Recorder) -> Self {
        let connections = Connections::new(|| Shares::now().connections);
        Self {
            board,
            events,
            connections: Arc::new(Mutex::new(connections)),
        }
    }

    /// Returns only if the site may not wait for its port.
    pub async fn serve(self, site: Site, handler: impl Handler) -> BindError {
        match self.listen(&site).await {
            Ok(listener) => self.answer_all(&listener, |_| true, handler).await,
            Err(error) => error,
        }
    }

    /// The same for a Service's health check, which also waits for a descriptor to spare.
    /// It resets a connection unless `answers_on` passes the address that was dialled.
    pub async fn serve_check(
        self,
        site: Site,
        answers_on: impl Fn(IpAddr) -> bool,
        handler: impl Handler,
    ) -> BindError {
        let bind = || -> io::Result<(Place, Listener)> {
            let place = descriptors::take(Use::CheckPort)?;
            Ok((place, Listener::bind(site.address, site.dual_stack)?))
        };
        match self.bind_patiently(&site, bind).await {
            Ok((_place, listener)) => self.answer_all(&listener, answers_on, handler).await,
            Err(error) => error,
        }
    }

    /// Fails only if the site may not wait for its port.
    pub async fn listen(&self, site: &Site) -> Result<Listener, BindError> {
        self.bind_patiently(site, || Listener::bind(site.address, site.dual_stack))
            .await
    }

    /// Reports each failure, and tries again. It fails only if the site may not wait for its port.
    pub async fn bind_patiently<T>(
        &self,
        site: &Site,
        bind: impl Fn() -> io::Result<T>,
    ) -> Result<T, BindError> {
        let mut problems = Problems::new(&self.board, ProblemKind::Bind);
        let mut has_failed = false;
        loop {
            let error = match bind() {
                Ok(bound) => {
                    if has_failed {
                        info!("now listening on {} for {}", site.address, site.purpose);
                    }
                    return Ok(bound);
                }
                Err(source) => BindError {
                    address: site.address,
                    purpose: site.purpose.clone(),
                    source,
                },
            };
            if site.hard_fail {
                return Err(error);
            }
            has_failed = true;
            let message = format!("{}; trying again every second", describe(&error));
            if problems.set(&(), [message.clone()])
                && let Some((subject, reason)) = &site.event
            {
                self.events.warn(subject.clone(), reason, message);
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn answer_all(
        &self,
        listener: &Listener,
        answers_on: impl Fn(IpAddr) -> bool,
        handler: impl Handler,
    ) -> ! {
        loop {
            let (stream, mut connections) = listener.accept(&self.connections).await;
            if !stream.local_addr().is_ok_and(|own| answers_on(own.ip())) {
                // If this fails, the connection is closed all the same.
                let _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
                continue;
            }
            let connection = answer_once(stream, handler.clone());
            connections.spawn(connection).await;
        }
    }
}

/// Answers one request, and closes the connection.
pub async fn answer_once(stream: TcpStream, handler: impl Handler) {
    let service = service_fn(move |request: http::Request<_>| {
        std::future::ready(Ok::<_, Infallible>(handler(request.uri().path())))
    });
    let mut http = http1();
    http.keep_alive(false).half_close(true);
    let connection = http.serve_connection(TokioIo::new(stream), service);
    // A client that is too slow, or has gone, needs no answer.
    let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
}

pub fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.max_buf_size(HEAD_BYTES);
    builder
}
