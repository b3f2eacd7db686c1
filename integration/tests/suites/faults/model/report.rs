//! The figures of a run.

use std::fmt;
use std::time::Duration;

use super::subject::Connections;

#[derive(Debug, Default)]
pub struct Report {
    seed: u64,
    pub histories: usize,
    pub events: usize,
    pub kills: usize,
    pub tamperings: usize,
    pub outages: usize,
    pub deaths: usize,
    /// For each node.
    pub connections: Vec<Connections>,
    /// After each history, of the agent that is never killed.
    pub memory_kib: Vec<(Duration, u64)>,
}

impl Report {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            ..Self::default()
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SAMPLES: usize = 10;
        let sum = |figure: fn(&Connections) -> usize| self.connections.iter().map(figure).sum();
        writeln!(f, "seed {}", self.seed)?;
        for (name, count) in [
            ("histories that matched the model", self.histories),
            ("API events", self.events),
            ("kills", self.kills),
            ("tamperings", self.tamperings),
            ("outages", self.outages),
            ("endpoints that died and returned", self.deaths),
            ("connections", sum(|c| c.total)),
            ("  failed between damage and repair", sum(|c| c.excused)),
            ("  failed at any other time", sum(|c| c.failed)),
        ] {
            writeln!(f, "{name:<36}{count:>10}")?;
        }
        writeln!(f, "resident memory of the agent that is never killed")?;
        let stride = self.memory_kib.len().div_ceil(SAMPLES).max(1);
        for (time, kib) in self.memory_kib.iter().rev().step_by(stride).rev() {
            writeln!(f, "  after {:>5} s{kib:>27} KiB", time.as_secs())?;
        }
        Ok(())
    }
}
