//! Programs from the system's packages.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};

use super::programs::{Program, Source};
use crate::process::{self, announce};

/// Installs the packages of those programs that have one, or tells the user how to.
pub fn install(apt: Option<PathBuf>, path: &OsStr, programs: &[Program]) -> Result<()> {
    let packages = packages(programs);
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    let Some(apt) = apt else {
        bail!("install these packages (as Debian names them), then try again: {list}");
    };
    if !process::is_root()? {
        bail!(
            "some programs are missing. Run this, then try again:\n\n    sudo apt-get install {list}\n"
        );
    }
    announce("Installing", &list);
    let run = |args: &[&str]| {
        let mut command = Command::new(&apt);
        command
            .env("PATH", path)
            .env("DEBIAN_FRONTEND", "noninteractive")
            .stdout(io::stderr());
        // A machine that has just started may be installing updates.
        command.args(["--quiet", "--option=DPkg::Lock::Timeout=300"]);
        process::run(command.args(args))
    };
    // One dead repository fails the update, and seldom the installation.
    if let Err(error) = run(&["update"]) {
        announce("Ignoring", &format!("{error:#}"));
    }
    let install = ["install", "--yes", "--no-remove", "--no-install-recommends"];
    run(&[&install, &packages[..]].concat())
}

fn packages(programs: &[Program]) -> Vec<&'static str> {
    let packages = programs.iter().flat_map(|program| match program.1 {
        // curl only recommends the certificates that HTTPS needs.
        Source::Debian("curl") => vec!["curl", "ca-certificates"],
        Source::Debian(package) => vec![package],
        Source::Etcd | Source::Kubernetes | Source::Helm | Source::Kind | Source::Actionlint => {
            Vec::new()
        }
    });
    packages.collect::<BTreeSet<_>>().into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_apt_the_message_names_each_package_once() {
        let programs = [
            Program("unshare", Source::Debian("util-linux")),
            Program("etcd", Source::Etcd),
            Program("nft", Source::Debian("nftables")),
            Program("nsenter", Source::Debian("util-linux")),
        ];
        let message = install(None, OsStr::new(""), &programs)
            .unwrap_err()
            .to_string();
        assert!(message.ends_with(": nftables util-linux"), "{message}");
    }
}
