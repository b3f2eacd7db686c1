//! Waiting for the cluster.

use std::time::{Duration, Instant};

use crate::cluster::Cluster;
use crate::cluster::pod::Pod;
use crate::error::{Error, Result};

/// For a pod to start, which includes the pull of its image, and for a controller to act.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// For what may not hold up a node that needs kube-proxy.
pub const SHORT_PATIENCE: Duration = Duration::from_secs(45);

const POLL: Duration = Duration::from_millis(250);

/// One look's result: the awaited value, or what is so instead.
pub type Seen<T> = std::result::Result<T, String>;

pub fn seen(holds: bool, instead: &str) -> Seen<()> {
    holds.then_some(()).ok_or_else(|| instead.to_owned())
}

/// Looks until the value is there. A failed request is no reason to give up, since a move can
/// break a connection. Any other error ends the wait.
pub async fn until<T>(what: &str, look: impl AsyncFnMut() -> Result<Seen<T>>) -> Result<T> {
    within(PATIENCE, what, look).await
}

pub async fn within<T>(
    patience: Duration,
    what: &str,
    mut look: impl AsyncFnMut() -> Result<Seen<T>>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        let instead = match look().await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(instead)) => instead,
            Err(error) if may_pass(&error) => error.to_string(),
            Err(error) => return Err(error),
        };
        if began.elapsed() > patience {
            let why = format!("waited {patience:?} for {what}: {instead}");
            return Err(Error::Overdue(why));
        }
        tokio::time::sleep(POLL + began.elapsed() / 20).await;
    }
}

fn may_pass(error: &Error) -> bool {
    matches!(
        error,
        Error::Api {
            code: None | Some(409 | 429 | 500..),
            ..
        }
    )
}

/// Why a pod is not ready. It is an error, with the end of its log, if that will not pass.
pub async fn why_not_ready<T>(cluster: &Cluster, what: &str, pod: &Pod) -> Result<Seen<T>> {
    match pod.trouble() {
        Some((true, why)) => {
            let words = last_line(&cluster.log(pod).await.unwrap_or_default());
            Err(Error::Unanswerable(format!(
                "{what} does not start: {why}{words}"
            )))
        }
        Some((false, why)) => Ok(Err(why)),
        None => Ok(Err("it has not started".to_owned())),
    }
}

/// The last line of a log in brackets, if there is one.
pub fn last_line(log: &str) -> String {
    let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    // clap ends its complaints with this advice.
    let line =
        lines.rfind(|line| !line.starts_with("For more information") && !line.starts_with("Usage"));
    line.map(|line| format!(" ({line:.300})"))
        .unwrap_or_default()
}
