//! `cargo xtask test`

mod kernel;
mod released;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use walkdir::{DirEntry, WalkDir};

use crate::packages::Packages;
use crate::process::{self, announce};
use crate::tools::{self, Tools};
use crate::workspace::Workspace;
use crate::{cluster, image};

/// By name, because actionlint finds them by itself only in a Git checkout.
const WORKFLOWS: &[&str] = &[
    ".github/workflows/release.yaml",
    ".github/workflows/test.yaml",
];

const CHART_LINT: &[&str] = &[
    "lint",
    "--strict",
    "--quiet",
    "deploy/chart",
    "--set=image.repository=localhost/sluice,image.tag=lint,apiServer=https://api.invalid",
    "--set=config.clusterCIDR=10.244.0.0/16",
    "--set=monitoring.enabled=true,monitoring.podMonitor.enabled=true",
    "--set=monitoring.prometheusRule.enabled=true,monitoring.dashboard.enabled=true",
];

/// Names the folder under which the tests find `ufw` and `firewalld`.
const FIREWALLS: &str = "SLUICE_FIREWALLS";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,

    /// Run the table and packet tests in QEMU instead, under Debian's Linux 6.1 or the given package
    #[arg(long, value_name = "FILE.deb", require_equals = true)]
    kernel: Option<Option<PathBuf>>,
}

/// Runs the quickest checks first.
pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    if let Some(package) = &options.kernel {
        return kernel::run(workspace, package.as_deref(), options.filter.as_deref());
    }
    let tools = Tools::provide(
        workspace,
        &[
            tools::TEST_BED,
            tools::KUBE_PROXY,
            tools::FIREWALLS,
            tools::MONITORING,
            tools::CHECKS,
        ],
    )?;

    let firewalls = firewalls(workspace)?;

    announce("Checking", "formatting");
    process::run(&mut workspace.cargo(&["fmt", "--all", "--check"]))
        .context("the formatting check failed; `cargo fmt --all` applies the changes")?;

    announce("Checking", "shell scripts");
    let mut shellcheck = Command::new("shellcheck");
    tools.expose(&mut shellcheck)?;
    process::run(shellcheck.args(scripts(workspace)?))?;

    announce("Checking", "the workflows and the chart");
    for (program, arguments) in [("actionlint", WORKFLOWS), ("helm", CHART_LINT)] {
        let mut lint = Command::new(program);
        tools.expose(&mut lint)?;
        process::run(lint.current_dir(&workspace.root).args(arguments))?;
    }

    let left_out = cluster::obstacle(options.filter.is_some())?;
    let (built, released) = thread::scope(|scope| {
        // The image's build ends with minutes on one core. `include` repeats it, and any error.
        if left_out.is_none() {
            scope.spawn(|| image::build(workspace, image::AGENT));
        }
        announce("Checking", "lints");
        let mut clippy = workspace.cargo(&["clippy", "--locked", "--workspace", "--all-targets"]);
        process::run(clippy.args(["--", "--deny=warnings"]))?;
        lint_fuzz_targets(workspace)?;
        let built = workspace.build_for_tests()?;
        anyhow::Ok((built, released::provide(workspace)?))
    })?;
    let mut tests = workspace.cargo(&["test", "--locked", "--workspace", "--no-fail-fast"]);
    built.expose(&mut tests)?;
    tests.env("SLUICE_RELEASED", released);
    tests.env(FIREWALLS, firewalls);
    tools.expose(&mut tests)?;
    if left_out.is_none() {
        cluster::include(workspace, &built, &mut tests)?;
    }
    announce("Running", "unit and integration tests");
    process::run(tests.args(&options.filter))?;
    match left_out {
        Some(advice) => announce("NOT RUN", &format!("the cluster suite: {advice}")),
        None => announce(
            "NOT RUN",
            "the lengthy migrations: `cargo xtask cluster` has them",
        ),
    }
    if options.filter.is_some() {
        return Ok(());
    }

    announce("Running", "the fake kernel beside the real one");
    let mut comparison = workspace.cargo(&["test", "--locked", "--workspace", "--bin=sluice"]);
    if !process::is_root()? {
        comparison.arg(r#"--config=target."cfg(unix)".runner="unshare --map-root-user""#);
    }
    process::run(comparison.args(["--", "--ignored", "kernel::tests"]))?;

    announce("Running", "a short comparison with kube-proxy");
    let mut differential = built.command("differential")?;
    tools.expose(&mut differential)?;
    process::hand_over(&mut differential)
}

fn firewalls(workspace: &Workspace) -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os(FIREWALLS) {
        return Ok(folder.into());
    }
    let packages = Packages::new(workspace.target.join("tools/firewalls"))?;
    let root = packages.with_dependencies("root", &["ufw", "firewalld", "python3-firewall"]);
    root.with_context(|| {
        format!("cannot get ufw and firewalld; set {FIREWALLS} to a folder with Debian's packages")
    })
}

/// They are outside the workspace, so nothing else would notice that they no longer compile.
fn lint_fuzz_targets(workspace: &Workspace) -> Result<()> {
    const MANIFEST: &str = "--manifest-path=fuzz/Cargo.toml";
    // With the workspace's versions, the dependencies are already checked.
    let [ours, theirs] = ["Cargo.lock", "fuzz/Cargo.lock"].map(|lock| workspace.root.join(lock));
    fs::copy(ours, &theirs).with_context(|| format!("cannot write {theirs:?}"))?;
    process::run(&mut workspace.cargo(&["fmt", MANIFEST, "--check"]))?;
    let mut clippy = workspace.cargo(&["clippy", MANIFEST, "--no-default-features"]);
    process::run(clippy.args(["--", "--deny=warnings"]))
}

fn scripts(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    let is_source = |entry: &DirEntry| {
        let name = entry.file_name().to_str();
        let generated = matches!(name, Some(".git" | "target" | "corpus" | "artifacts"));
        !generated && entry.path() != workspace.target
    };
    let mut scripts = Vec::new();
    for entry in WalkDir::new(&workspace.root)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_source)
    {
        let entry = entry?;
        let path = entry.path();
        if entry.file_type().is_file()
            && is_script(path).with_context(|| format!("cannot read {path:?}"))?
        {
            scripts.push(entry.into_path());
        }
    }
    Ok(scripts)
}

fn is_script(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(128).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start);
    let shebang = start
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("#!"));
    let is_shell = |line: &str| {
        line.split(['/', ' '])
            .any(|word| matches!(word, "sh" | "bash"))
    };
    Ok(
        shebang.is_some_and(is_shell)
            || path.extension().is_some_and(|extension| extension == "sh"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_are_found_by_name_or_first_line_outside_build_output() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_owned();
        for (name, content) in [
            (".ci/run", "#!/bin/sh -e\n"),
            ("a/sourced.sh", "x=1\n"),
            ("b/tool", "#!/usr/bin/env bash\n"),
            ("b/other", "#!/usr/bin/env python3\n# bash\n"),
            (".git/hooks/pre-commit", "#!/bin/sh\n"),
            ("target/x.sh", ""),
            ("moved/x.sh", ""),
        ] {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), content).unwrap();
        }
        let workspace = Workspace {
            target: root.join("moved"),
            root: root.clone(),
        };
        let expected = [".ci/run", "a/sourced.sh", "b/tool"].map(|name| root.join(name));
        assert_eq!(scripts(&workspace).unwrap(), expected);
    }
}
