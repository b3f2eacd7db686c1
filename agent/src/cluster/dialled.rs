//! Follows the addresses at which this agent reaches the API server.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use sluice_client::connect::Address;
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
        // Until a plugin has run, nothing is dialled, and the proxy is not known.
        let is_final = client.current_access().is_some();
        let (addresses, pause) = match resolve(&client).await {
            Ok(addresses) if is_final => (addresses, REFRESH),
            Ok(addresses) => (addresses, RETRY),
            Err(error) => {
                // The watches fail for the same reason, and report it.
                debug!("cannot look up the name of the API server or its proxy: {error}");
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

pub async fn resolve(client: &Client) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for address in needed(client)? {
        let port = address.port;
        let found = tokio::net::lookup_host((address.host(), port)).await?;
        addresses.extend(found.map(|found| SocketAddr::new(found.ip().to_canonical(), port)));
    }
    addresses.sort();
    Ok(addresses)
}

fn needed(client: &Client) -> io::Result<Vec<Address>> {
    let Some(access) = client.current_access() else {
        let server = sluice_client::connect::server_address(client.server());
        return Ok(vec![server.map_err(io::Error::other)?]);
    };
    let settings = access.transport.connector.settings();
    let server = settings.server().clone();
    Ok(match settings.proxy().cloned() {
        None => vec![server],
        // A proxy on this node dials through the table too.
        Some(proxy) if server.host().parse::<IpAddr>().is_ok() => vec![proxy, server],
        // The server's name may mean something only to the proxy.
        Some(proxy) => vec![proxy],
    })
}
