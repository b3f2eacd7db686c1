//! etcd from Debian 13's package, whichever release this machine runs.
//!
//! The API server serves consistent lists from its cache, and streams them, only with etcd 3.5.13
//! or later. conda-forge and Debian 12 have 3.4.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::programs::ETCD_VERSION;
use crate::packages::{KEYRING, Packages};
use crate::process;

pub fn is_available() -> bool {
    Path::new(KEYRING).exists()
}

/// The program appears in `folder` only if it runs here, and is the pinned version.
pub fn unpack(folder: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(folder)?;
    let packages = Packages::of_release(scratch.path().to_owned(), "trixie")?;
    let root = packages.provide("etcd", || Ok(vec!["etcd-server".to_owned()]))?;
    let program = root.join("usr/bin/etcd");
    let versions = process::read(Command::new(&program).arg("--version"))?;
    let version = versions.lines().next().unwrap_or_default();
    ensure!(
        version == format!("etcd Version: {ETCD_VERSION}"),
        "it has {version}, and {ETCD_VERSION} is pinned"
    );
    fs::rename(&program, folder.join("etcd")).with_context(|| format!("cannot move {program:?}"))
}
