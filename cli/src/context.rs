//! What every command works with.

use std::io;
use std::time::Duration;

use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::options::Global;
use crate::stop::Stop;
use crate::terminal::{self, Terminal, Tone};

#[derive(Clone)]
pub struct Context {
    pub options: Global,
    pub cluster: Cluster,
    pub clock: Clock,
    pub stop: Stop,
    pub terminal: Terminal,
}

impl Context {
    /// `timeout` is the command's own default for `--timeout`, in which zero means none.
    pub async fn new(options: Global, timeout: Option<Duration>) -> Result<Self> {
        let timeout = options.timeout.or(timeout);
        let stop = Stop::listen(timeout.filter(|timeout| !timeout.is_zero()))?;
        Ok(Self {
            cluster: stop.or(Cluster::connect(&options)).await?,
            clock: Clock::start(),
            terminal: Terminal(options.output),
            stop,
            options,
        })
    }

    /// Asks on the terminal. A refusal is an error, so that it passes no pipeline.
    pub async fn confirm(&self, question: &str) -> Result<()> {
        terminal::note(Tone::Warning.on(format!("{question} [y/N]")));
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok());
        let answer = async { Ok(answer.await.ok().flatten()) };
        let answer = self.stop.or(answer).await?;
        let why = match answer.map(|line| line.trim().to_lowercase()).as_deref() {
            Some("y" | "yes") => return Ok(()),
            Some(_) => "the answer was not yes",
            None => "there was no answer; --yes begins without asking",
        };
        Err(Error::Unanswerable(format!("nothing was changed: {why}")))
    }
}
