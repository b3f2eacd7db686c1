//! Probes that only this very process can answer.
//!
//! On the host's network, a port may be held by kube-proxy or by an older agent.
//! A socket in the pod's own volume cannot be.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{self, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use crate::config::Probe;
use crate::observe::Health;

const READY: &str = "ready";
const STARTING: &str = "starting";
const CLOSED: &str = "closed";
const STUCK: &str = "stuck";

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("the agent does not answer on its probe socket")]
    Silent(#[from] io::Error),
    #[error(
        "the agent has not caught up with the cluster, or will not take over; its log says why"
    )]
    Starting,
    #[error("the agent has closed this node's NodePorts: nodePortAddresses matches no address")]
    Closed,
    #[error("a change has waited too long for the kernel; the agent's log says why")]
    Stuck,
}

/// The listener is ready for another thread's runtime to adopt.
pub fn listen(path: &Path) -> io::Result<net::UnixListener> {
    // An earlier container of the same pod has left its socket behind.
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listener = net::UnixListener::bind(path)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub async fn answer(listener: UnixListener, health: Arc<Health>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let state = health.state();
        let word = match (health.is_live(), state.ready) {
            (false, _) => STUCK,
            (true, false) => STARTING,
            // This stalls a rollout that has no standby to refuse it.
            (true, true) if state.has_closed_node_ports => CLOSED,
            (true, true) => READY,
        };
        // A prober that has gone needs no answer.
        let _ = stream.write_all(word.as_bytes()).await;
    }
}

pub fn ask(path: &Path, probe: Probe) -> Result<(), ProbeError> {
    let (stream, mut word) = (UnixStream::connect(path)?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.take(16).read_to_string(&mut word)?;
    match (&*word, probe) {
        (READY, _) | (STARTING | CLOSED, Probe::Live) => Ok(()),
        (STARTING, Probe::Ready) => Err(ProbeError::Starting),
        (CLOSED, Probe::Ready) => Err(ProbeError::Closed),
        (STUCK, _) => Err(ProbeError::Stuck),
        _ => Err(io::Error::from(ErrorKind::InvalidData).into()),
    }
}
