//! Ctrl-C and `--timeout`. Neither ends the process: a command sees them, and can clean up.

use std::time::{Duration, Instant};
use std::{io, process};

use tokio::sync::watch;

use crate::error::{Error, Result, StopReason};
use crate::terminal::{self, Tone};

/// `timeout` signals its child and then its group, and a closing terminal may do the like.
const ECHO: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Stop(watch::Sender<Option<StopReason>>);

impl Stop {
    /// From here on the first signal only asks to stop. Another, a second later, ends the process.
    pub fn listen(timeout: Option<Duration>) -> Result<Self> {
        let stop = Self(watch::Sender::new(None));
        let (mut signals, signalled) = (Signals::new().map_err(Error::Signals)?, stop.clone());
        tokio::spawn(async move {
            signals.next().await;
            signalled.0.send_replace(Some(StopReason::Interrupted));
            let first = Instant::now();
            while first.elapsed() < ECHO {
                signals.next().await;
            }
            terminal::note(
                Tone::Bad
                    .on("Ended without cleaning up. Run a migration again, or a drill again with --cleanup."),
            );
            process::exit(Error::Stopped(StopReason::Interrupted).exit_code().into());
        });
        if let Some(timeout) = timeout {
            let timed = stop.clone();
            tokio::spawn(async move {
                tokio::time::sleep(timeout).await;
                timed
                    .0
                    .send_modify(|r| *r = r.or(Some(StopReason::Timeout)));
            });
        }
        Ok(stop)
    }

    pub async fn requested(&self) -> StopReason {
        let mut changes = self.0.subscribe();
        let reason = changes.wait_for(Option::is_some).await.map(|r| *r);
        reason.ok().flatten().expect("this holds the sender")
    }

    /// For work that may end only at some points.
    pub fn check(&self) -> Result<()> {
        self.0
            .borrow()
            .map_or(Ok(()), |reason| Err(Error::Stopped(reason)))
    }

    /// Runs `work` unless a stop comes first. Not for a write, whose outcome would be unknown.
    pub async fn or<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            reason = self.requested() => Err(Error::Stopped(reason)),
            outcome = work => outcome,
        }
    }

    pub async fn sleep(&self, pause: Duration) -> Result<()> {
        let sleep = async {
            tokio::time::sleep(pause).await;
            Ok(())
        };
        self.or(sleep).await
    }
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 3]);

#[cfg(unix)]
impl Signals {
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    async fn next(&mut self) {
        let signals = self.0.iter_mut().map(|signal| Box::pin(signal.recv()));
        futures_util::future::select_all(signals).await;
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
