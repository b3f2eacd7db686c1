//! What the agent can be asked to do, other than to run.

use std::io::{self, Write};

use anyhow::{bail, ensure};
use serde::Serialize;
use sluice_proto::migrate::{DryRun, KubeProxyRules};

use crate::config::{Config, Format, Invocation};
use crate::kernel::lock::Lock;
use crate::kernel::{self, Socket};
use crate::kube_proxy::{frontends, rules};
use crate::observe::logging;
use crate::preflight::{self, Finding, Severity};
use crate::process::{self, runtime};

/// Prints what would break on this node, and changes nothing.
pub fn check(config: &Config) -> anyhow::Result<()> {
    let findings = runtime()?.block_on(preflight::all(config));
    let mut out = io::stdout().lock();
    print_findings(&mut out, &findings)?;
    let errors = findings.iter().filter(|f| f.severity == Severity::Error);
    ensure!(errors.count() == 0, "this node is not ready for Sluice");
    match findings.is_empty() {
        true => writeln!(out, "Nothing stands in Sluice's way on this node.")?,
        false => writeln!(out, "Sluice can run on this node; see the warnings above.")?,
    }
    Ok(())
}

/// Prints what would change for the clients of kube-proxy, and changes nothing.
pub fn dry_run(invocation: &Invocation, format: Format) -> anyhow::Result<()> {
    let report = runtime()?.block_on(preflight::dry_run::run(invocation));
    // From here on nothing goes to stderr: in a pod's log it could land inside a long line.
    logging::flush();
    match format {
        Format::Text => print_dry_run(&report)?,
        Format::Json => print_json(&report)?,
    }
    if report.would_lose_traffic() {
        process::exit(1);
    }
    Ok(())
}

fn print_dry_run(report: &DryRun) -> io::Result<()> {
    let mut out = io::stdout().lock();
    print_findings(&mut out, &report.findings)?;
    for difference in &report.differences {
        let kind = if difference.lost { "lost" } else { "differs" };
        writeln!(out, "{kind}: {}", logging::escape(&difference.to_string()))?;
    }
    let (compared, differing) = (report.compared, report.differences.len());
    let same = compared - differing;
    writeln!(
        out,
        "Sluice would serve {same} of kube-proxy's {compared} frontends alike."
    )
}

fn print_findings(out: &mut impl Write, findings: &[Finding]) -> io::Result<()> {
    for finding in findings {
        let [problem, fix] = [&finding.problem, &finding.fix].map(|text| logging::escape(text));
        writeln!(out, "{}: {problem}\n  fix: {fix}", finding.severity)?;
    }
    Ok(())
}

pub fn list_kube_proxy() -> anyhow::Result<()> {
    let mut socket = Socket::open()?;
    let own = runtime()?.block_on(kernel::addresses::all())?;
    let frontends = frontends::read(&mut socket, &own)?.into_iter();
    let mut found = KubeProxyRules {
        addresses: frontends.map(Into::into).collect(),
        in_ipvs_mode: frontends::is_in_ipvs_mode(),
        needed_by_calico: false,
    };
    for family in kernel::families() {
        found.needed_by_calico |= rules::has_calico(&mut socket, family)?;
    }
    print_json(&found)
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

/// Deletes Sluice's tables and chains, and nobody else's.
pub fn cleanup() -> anyhow::Result<()> {
    let Some(_lock) = Lock::try_acquire()? else {
        bail!("an agent is running on this node and would put its tables back: stop it first");
    };
    Ok(Socket::open()?.tear_down()?)
}
