//! `cargo xtask test --kernel`: the table and packet tests, under another kernel in QEMU.
//!
//! The guest has no network device and no disk. Its one file system is an
//! archive that holds the suites, the agent, a control plane and a few tools.

mod archive;
mod linux;
mod machine;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::archive::Archive;
use self::linux::Kernel;
use self::machine::Machine;
use super::released;
use crate::packages::Packages;
use crate::process::{self, announce};
use crate::tools::{self, Tools};
use crate::workspace::Workspace;

/// The tests whose outcome depends on the kernel, by how their names start.
const SELECTION: &[&str] = &[
    "affinity::",
    "balancing::",
    "churn::",
    "cluster_ip::",
    "conntrack::",
    "dry_run::ipvs",
    "dry_run::legacy",
    "failover::",
    "invalid::",
    "life_cycle::",
    "policies::",
    "preflight::a_clean_node",
    "source_ranges::",
    "table::",
    "traffic::",
    "verdicts::",
];

/// `package` is a kernel to boot in place of Debian's 6.1.
pub fn run(workspace: &Workspace, package: Option<&Path>, filter: Option<&str>) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "--kernel needs an x86-64 machine: the guest runs this machine's programs"
    );
    let tools = Tools::provide(workspace, &[tools::GUEST])?;
    let packages = Packages::new(workspace.target.join("tools/guest"))?;
    let kernel = Kernel::provide(&packages, package)?;
    let machine = Machine::new(&tools, &packages, &kernel)?;

    announce("Building", "the agent and the suites");
    let built = workspace.build(&["--workspace", "--bin=sluice", "--test=suites"])?;
    let suites = built.path("suites")?;
    let mut list = Command::new(suites);
    tools.expose(&mut list)?;
    let arguments = arguments(&process::read(list.arg("--list"))?, filter)?;

    announce("Packing", "the guest's files");
    let image = packages.scratch("image")?;
    let mut archive = Archive::create(image.path())?;
    archive.add("init", include_bytes!("kernel/init.sh"))?;
    archive.add("arguments", arguments.join("\n").as_bytes())?;
    archive.add_program("sluice", built.path("sluice")?)?;
    archive.add_program("sluice-released", &released::provide(workspace)?)?;
    archive.add_program("suites", suites)?;
    for (name, path) in tools.paths(tools::GUEST) {
        archive.add_program(name, &path)?;
    }
    // `nft` reads the names of protocols here.
    let protocols = "tcp 6 TCP\nudp 17 UDP\nsctp 132 SCTP\n";
    archive.add("etc/protocols", protocols.as_bytes())?;
    add_extensions(&mut archive)?;
    add_modules(&mut archive, &kernel)?;
    archive.finish()?;
    machine.run(image.path())
}

/// iptables loads these as it needs them.
fn add_extensions(archive: &mut Archive) -> Result<()> {
    const FOLDER: &str = "/usr/lib/x86_64-linux-gnu/xtables";
    for entry in fs::read_dir(FOLDER).with_context(|| format!("cannot read {FOLDER}"))? {
        let path = entry?.path();
        archive.add(&path.to_string_lossy()[1..], &fs::read(&path)?)?;
    }
    Ok(())
}

fn add_modules(archive: &mut Archive, kernel: &Kernel) -> Result<()> {
    for module in &kernel.modules {
        let name = module.file_name().unwrap_or_default().display();
        let path = format!("lib/modules/{}/{name}", kernel.release);
        archive.add(&path, &fs::read(module)?)?;
    }
    Ok(())
}

/// The suites take one filter only, so every other test is skipped by name.
///
/// One thread in one process means one control plane, which is slow to start when emulated.
fn arguments(listing: &str, filter: Option<&str>) -> Result<Vec<String>> {
    let is_wanted = |name: &&str| match filter {
        Some(filter) => filter.split(',').any(|part| name.contains(part)),
        None => SELECTION.iter().any(|start| name.starts_with(start)),
    };
    let names = listing.lines().filter_map(|l| l.strip_suffix(": test"));
    let (wanted, others): (Vec<_>, Vec<_>) = names.partition(is_wanted);
    ensure!(!wanted.is_empty(), "the filter matches no test");
    let fixed = [
        "--test-threads=1",
        "--color=never",
        "--include-ignored",
        "--exact",
    ]
    .map(String::from);
    let skips = others.into_iter().map(|name| format!("--skip={name}"));
    Ok(fixed.into_iter().chain(skips).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skipped(filter: Option<&str>) -> Result<Vec<String>> {
        let listing = "table::a: test\nhealth::b: test\nfaults::table::c: test\n";
        Ok(arguments(listing, filter)?.split_off(4))
    }

    #[test]
    fn a_filter_replaces_the_selection_and_must_match() {
        let by_default = ["--skip=health::b", "--skip=faults::table::c"];
        assert_eq!(skipped(None).unwrap(), by_default);
        assert_eq!(skipped(Some("table")).unwrap(), ["--skip=health::b"]);
        assert_eq!(skipped(Some("::b,::c")).unwrap(), ["--skip=table::a"]);
        assert!(skipped(Some("nothing")).is_err());
    }
}
