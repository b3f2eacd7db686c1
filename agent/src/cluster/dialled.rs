//! Follows the addresses at which this agent reaches the API server.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http::Uri;
use sluice_engine::routing::Update;
use tracing::debug;

use super::Client;
use crate::queue::Queue;

const REFRESH: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

/// Tells routing after the first lookup, whatever it finds, and then of each change.
pub async fn follow(client: Client, queue: Queue) {
    let mut told: Option<Vec<SocketAddr>> = None;
    loop {
        let (addresses, pause) = match resolve(client.server()).await {
            Ok(addresses) => (addresses, REFRESH),
            Err(error) => {
                // The watches fail for the same reason, and report it.
                debug!("cannot look up the API server's name: {error}");
                (told.clone().unwrap_or_default(), RETRY)
            }
        };
        if told.as_ref() != Some(&addresses) {
            told = Some(addresses.clone());
            queue.update(Update::ApiServer(addresses), None).await;
        }
        tokio::time::sleep(pause).await;
    }
}

pub async fn resolve(server: &Uri) -> io::Result<Vec<SocketAddr>> {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let default_port = match server.scheme_str() {
        Some("http") => 80,
        _ => 443,
    };
    let port = server.port_u16().unwrap_or(default_port);
    let found = tokio::net::lookup_host((host, port)).await?;
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), port);
    let mut addresses: Vec<_> = found.map(canonical).collect();
    addresses.sort();
    Ok(addresses)
}
