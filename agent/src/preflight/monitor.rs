//! Keeps a running agent's findings current. What it finds out by doing its work is left out.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use sluice_engine::problems::{ProblemKind, Problems};
use tokio::task::spawn_blocking;

use super::{api, neighbours};
use crate::cluster::Client;
use crate::config::Config;
use crate::kernel::{Error, Socket};
use crate::observe::Observer;

const NODE_PERIOD: Duration = Duration::from_secs(2);

/// A look at a large ruleset is followed by a pause this many times as long.
const PAUSE: u32 = 50;

/// Every node asks, so this is seldom.
const API_PERIOD: Duration = Duration::from_secs(300);

/// The findings count as problems for as long as they last.
pub async fn run(
    config: &Config,
    client: &Client,
    observer: &Observer,
) -> Result<Infallible, Error> {
    let socket = Socket::open()?;
    observer.health.start_is_over().await;
    tokio::select! {
        never = follow_node(socket, observer) => Ok(never),
        never = follow_api(config, client, observer) => Ok(never),
    }
}

async fn follow_node(mut socket: Socket, observer: &Observer) -> Infallible {
    let mut problems = Problems::new(&observer.board, ProblemKind::Preflight);
    loop {
        let began = Instant::now();
        let look = move || (neighbours::check(&mut socket), socket);
        let outcome;
        (outcome, socket) = spawn_blocking(look)
            .await
            .expect("a panic ends the process");
        // A look that fails ends no finding.
        if let Ok(findings) = outcome {
            problems.set(&(), findings.iter().map(ToString::to_string));
        }
        tokio::time::sleep(NODE_PERIOD.max(began.elapsed() * PAUSE)).await;
    }
}

async fn follow_api(config: &Config, client: &Client, observer: &Observer) -> Infallible {
    let mut problems = Problems::new(&observer.board, ProblemKind::Preflight);
    loop {
        // The watches report a server that cannot be used.
        if let Ok(findings) = api::check(config, client, api::Depth::Silent).await {
            problems.set(&(), findings.iter().map(ToString::to_string));
        }
        tokio::time::sleep(API_PERIOD).await;
    }
}
