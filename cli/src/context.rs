//! What every command works with.

use std::time::Duration;

use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::options::Global;
use crate::stop::Stop;
use crate::terminal::Terminal;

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
}
