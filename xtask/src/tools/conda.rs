//! Kubernetes, Helm, kind and actionlint from conda-forge.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::programs::{ACTIONLINT_VERSION, HELM_VERSION, KIND_VERSION, KUBERNETES_VERSION};
use crate::process::{self, announce};

/// Written last. An environment cannot be built aside and moved, since it records its own path.
const COMPLETE: &str = ".complete";

/// The installers, in the order of preference.
pub const NAMES: [&str; 3] = ["micromamba", "mamba", "conda"];

/// The folder with the programs, if an earlier installation ran to its end.
pub fn installed(prefix: &Path) -> Option<PathBuf> {
    prefix.join(COMPLETE).exists().then(|| prefix.join("bin"))
}

pub fn install(conda: &Path, prefix: &Path) -> Result<PathBuf> {
    announce(
        "Installing",
        &format!("Kubernetes {KUBERNETES_VERSION}, Helm, kind and actionlint from conda-forge"),
    );
    if prefix.exists() {
        fs::remove_dir_all(prefix)
            .with_context(|| format!("cannot remove the unfinished {prefix:?}"))?;
    }
    let mut create = Command::new(conda);
    create
        .args(["create", "--yes"])
        .args(["--override-channels", "--channel=conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .arg(format!("kubernetes-server={KUBERNETES_VERSION}"))
        .arg(format!("kubernetes-client={KUBERNETES_VERSION}"))
        .arg(format!("kubernetes-helm={HELM_VERSION}"))
        .arg(format!("kubernetes-kind={KIND_VERSION}"))
        .arg(format!("actionlint={ACTIONLINT_VERSION}"));
    // Progress must not end up in a benchmark's saved output.
    process::run(create.stdout(io::stderr()))?;
    fs::write(prefix.join(COMPLETE), "")?;
    Ok(prefix.join("bin"))
}
