//! An application that shuts down in one of the ways that real ones do.

use std::convert::Infallible;
use std::env;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

const SLOW_SECONDS: u16 = 3;

/// How long an idle connection stays open after the signal: a request may be on its way.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What to do on SIGTERM
    #[arg(long, value_enum, default_value = "exit")]
    on_signal: Reaction,
    /// Answer `/` with 503 for this long after the first request for it, although `/ready` passes
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    warm_up: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Reaction {
    /// Exit at once
    Exit,
    /// Stop listening, finish the requests in hand, and exit
    Drain,
    /// Go on until it is killed
    Ignore,
}

struct Sample {
    options: Options,
    /// The pod's, which responses have in their body and in `X-Pod`.
    name: HeaderValue,
    first_request: OnceLock<Instant>,
    draining: CancellationToken,
}

pub async fn run(options: Options, terminated: impl Future<Output = ()>) -> Result<()> {
    let port = options.port;
    // The first takes both families, where the kernel has IPv6.
    let places = [
        (Ipv6Addr::UNSPECIFIED, port).into(),
        (Ipv4Addr::UNSPECIFIED, port).into(),
    ];
    let listener = TcpListener::bind::<&[SocketAddr]>(&places).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    let reaction = options.on_signal;
    let sample = Arc::new(Sample {
        options,
        name: env::var("HOSTNAME").context("HOSTNAME")?.parse()?,
        first_request: OnceLock::new(),
        draining: CancellationToken::new(),
    });
    let connections = TaskTracker::new();
    let mut terminated = pin!(terminated);
    loop {
        tokio::select! {
            () = &mut terminated, if reaction != Reaction::Ignore => break,
            accepted = listener.accept() => {
                connections.spawn(sample.clone().converse(accepted?.0));
            }
        }
    }
    if reaction == Reaction::Drain {
        // Closing would reset those that wait to be accepted.
        let listener = listener.into_std()?;
        while let Ok((stream, _)) = listener.accept() {
            stream.set_nonblocking(true)?;
            connections.spawn(sample.clone().converse(TcpStream::from_std(stream)?));
        }
        drop(listener);
        sample.draining.cancel();
        connections.close();
        connections.wait().await;
    }
    Ok(())
}

impl Sample {
    async fn converse(self: Arc<Self>, stream: TcpStream) -> hyper::Result<()> {
        let service = service_fn(|request| self.answer(request));
        let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        let mut connection = pin!(connection);
        let lingered = async {
            self.draining.cancelled().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            outcome = &mut connection => return outcome,
            () = lingered => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let warm_up = Duration::from_secs(self.options.warm_up.into());
        let is_cold = || self.first_request.get_or_init(Instant::now).elapsed() < warm_up;
        let path = request.uri().path();
        let given = path.strip_prefix("/slow/").and_then(|n| n.parse().ok());
        let status = match (path, given.or((path == "/slow").then_some(SLOW_SECONDS))) {
            ("/", _) if is_cold() => StatusCode::SERVICE_UNAVAILABLE,
            ("/" | "/ready", _) => StatusCode::OK,
            (_, None) => StatusCode::NOT_FOUND,
            (_, Some(seconds)) => {
                tokio::time::sleep(Duration::from_secs(seconds.into())).await;
                StatusCode::OK
            }
        };
        let name = &self.name;
        let mut response = Response::new([name.as_bytes(), b"\n"].concat().into());
        *response.status_mut() = status;
        response.headers_mut().insert("x-pod", name.clone());
        if self.draining.is_cancelled() {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}
