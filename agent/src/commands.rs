//! What the agent can be asked to do, other than to run.

use std::io::Write;

use anyhow::{bail, ensure};

use crate::config::Config;
use crate::kernel::Socket;
use crate::kernel::lock::Lock;
use crate::observe::logging;
use crate::preflight::{self, Severity};
use crate::process::runtime;

/// Prints what would break on this node, and changes nothing.
pub fn check(config: &Config) -> anyhow::Result<()> {
    let findings = runtime()?.block_on(preflight::all(config));
    let mut out = std::io::stdout().lock();
    for finding in &findings {
        let [problem, fix] = [&finding.problem, &finding.fix].map(|text| logging::escape(text));
        writeln!(out, "{}: {problem}\n  fix: {fix}", finding.severity)?;
    }
    let errors = findings.iter().filter(|f| f.severity == Severity::Error);
    ensure!(errors.count() == 0, "this node is not ready for Sluice");
    match findings.is_empty() {
        true => writeln!(out, "Nothing stands in Sluice's way on this node.")?,
        false => writeln!(out, "Sluice can run on this node; see the warnings above.")?,
    }
    Ok(())
}

/// Deletes Sluice's tables and chains, and nobody else's.
pub fn cleanup() -> anyhow::Result<()> {
    let Some(_lock) = Lock::try_acquire()? else {
        bail!("an agent is running on this node and would put its tables back: stop it first");
    };
    Ok(Socket::open()?.tear_down()?)
}
