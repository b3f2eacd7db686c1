//! What a test tells the test application's client: a line of JSON, answered by a [`Tally`].

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Makes requests, each on a new connection, and stops at the first failure.
    Get {
        address: SocketAddr,
        path: String,
        count: usize,
    },
    /// Makes a request on the session's one lasting connection.
    Reuse(SocketAddr),
    /// Sends requests, each on a new connection, which it closes without waiting for the answer.
    Abandon { address: SocketAddr, count: usize },
    /// Starts making new connections, for as long as the session lasts.
    Stream(SocketAddr),
    /// The same at a fixed rate, side by side, and each waits 8 s for its connection.
    Load(SocketAddr),
    /// The same with DNS lookups over UDP, each of which waits a second.
    Lookups(SocketAddr),
    /// Asks what has become of those so far.
    Report,
    /// Requests a path from the API server, the way that pods do.
    Api(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    Refused,
    Other(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// By the response's body, which for the test application is the pod's name.
    pub answered: BTreeMap<String, usize>,
    pub failed: Vec<Failure>,
    /// Under load: when the latest attempt began that has ended, and the latest that has failed.
    pub latest: Option<SystemTime>,
    pub latest_failure: Option<SystemTime>,
}

impl Tally {
    pub fn record(&mut self, outcome: Result<String, Failure>) {
        match outcome {
            Ok(body) => *self.answered.entry(body).or_default() += 1,
            Err(failure) => self.failed.push(failure),
        }
    }

    pub fn total(&self) -> usize {
        self.answered.values().sum::<usize>() + self.failed.len()
    }
}
