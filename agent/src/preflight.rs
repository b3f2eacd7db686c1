//! Finds what would break on this node, and says how to fix it.

mod api;
mod features;
pub mod monitor;
mod neighbours;
mod routing;

use std::fmt;

use sluice_engine::problems::describe;

use crate::cluster::Client;
use crate::config::Config;
use crate::kernel::Socket;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Sluice cannot work.
    Error,
    /// Some traffic may break, depending on what else runs here.
    Warning,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Error => "error",
            Self::Warning => "warning",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
}

impl Finding {
    fn error(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            problem: problem.into(),
            fix: fix.into(),
        }
    }

    fn warning(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::error(problem, fix)
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.problem, self.fix)
    }
}

pub async fn all(config: &Config) -> Vec<Finding> {
    let mut findings = features::check(config);
    // If nftables cannot be read, that is among the findings already.
    let neighbours = Socket::open().and_then(|mut socket| neighbours::check(&mut socket));
    findings.extend(neighbours.unwrap_or_default());
    if let Err(error) = ask_api(config, &mut findings).await {
        findings.push(Finding::error(
            "cannot use the API server",
            describe(&*error),
        ));
    }
    findings
}

async fn ask_api(config: &Config, findings: &mut Vec<Finding>) -> anyhow::Result<()> {
    let client = Client::new(config).await?;
    let of_api = api::check(config, &client, api::Depth::Everything).await?;
    let is_usable = of_api
        .iter()
        .all(|finding| finding.severity != Severity::Error);
    findings.extend(of_api);
    if is_usable {
        findings.extend(routing::check(config, &client).await?);
    }
    Ok(())
}
