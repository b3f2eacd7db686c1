//! Debian packages that are unpacked and never installed.
//!
//! A kernel would change how this machine boots, a firewall would start on it, and QEMU can
//! conflict with what it has.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::{Builder, NamedTempFile, TempDir};

use crate::process::{self, announce};

/// The keys of Debian's releases. It also has those of the next one.
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Packages {
    cache: PathBuf,
    /// A `sources.list` that takes the place of the machine's.
    sources: Option<PathBuf>,
}

impl Packages {
    pub fn new(cache: PathBuf) -> Result<Self> {
        let lists = cache.join("apt/lists/partial");
        fs::create_dir_all(&lists).with_context(|| format!("cannot create {lists:?}"))?;
        Ok(Self {
            cache,
            sources: None,
        })
    }

    /// The packages of one release of Debian, by its code name.
    pub fn of_release(cache: PathBuf, release: &str) -> Result<Self> {
        let mut packages = Self::new(cache)?;
        let sources = packages.cache.join("apt/sources.list");
        let line =
            format!("deb [signed-by={KEYRING}] http://deb.debian.org/debian {release} main\n");
        fs::write(&sources, line).with_context(|| format!("cannot write {sources:?}"))?;
        packages.sources = Some(sources);
        Ok(packages)
    }

    pub fn scratch(&self, prefix: &str) -> Result<NamedTempFile> {
        Ok(Builder::new().prefix(prefix).tempfile_in(&self.cache)?)
    }

    pub fn scratch_folder(&self) -> Result<TempDir> {
        Ok(TempDir::new_in(&self.cache)?)
    }

    /// A folder with the packages, and with those of their dependencies that this machine lacks.
    pub fn with_dependencies(&self, name: &str, packages: &[&str]) -> Result<PathBuf> {
        self.provide(name, || {
            let mut trial = self.apt("apt-get");
            trial.args(["install", "--simulate", "--no-install-recommends"]);
            let plan = process::read(trial.args(packages))?;
            let missing = plan.lines().filter_map(|line| line.strip_prefix("Inst "));
            let missing = missing.filter_map(|line| line.split(' ').next());
            let all: BTreeSet<_> = missing.chain(packages.iter().copied()).collect();
            Ok(all.into_iter().map(str::to_owned).collect())
        })
    }

    /// The folder gets its name last, so one that exists is complete.
    pub fn provide(
        &self,
        name: &str,
        packages: impl Fn() -> Result<Vec<String>>,
    ) -> Result<PathBuf> {
        let root = self.cache.join(name);
        if root.exists() {
            return Ok(root);
        }
        announce("Fetching", name);
        // One dead repository fails the update, and seldom the download.
        if let Err(error) = process::run(self.apt("apt-get").arg("update").stdout(io::stderr())) {
            announce("Ignoring", &format!("{error:#}"));
        }
        let (downloads, files) = (TempDir::new_in(&self.cache)?, TempDir::new_in(&self.cache)?);
        let mut download = self.apt("apt-get");
        download.current_dir(&downloads).stdout(io::stderr());
        process::run(download.arg("download").args(packages()?))?;
        for package in fs::read_dir(&downloads)? {
            unpack(&package?.path(), files.path())?;
        }
        fs::rename(&files, &root).with_context(|| format!("cannot create {root:?}"))?;
        Ok(root)
    }

    /// With lists of its own, apt needs no privilege and leaves the machine's as they are.
    pub fn apt(&self, program: &str) -> Command {
        let state = self.cache.join("apt");
        let mut command = Command::new(program);
        command
            .arg("--quiet=2")
            .arg(format!("-oDir::Cache={}", state.display()))
            .arg(format!("-oDir::State::Lists={}/lists", state.display()));
        if let Some(sources) = &self.sources {
            command
                .arg(format!("-oDir::Etc::SourceList={}", sources.display()))
                .arg("-oDir::Etc::SourceParts=/dev/null");
        }
        command
    }
}

pub fn unpack(package: &Path, folder: &Path) -> Result<()> {
    let mut dpkg = Command::new("dpkg-deb");
    process::run(dpkg.arg("--extract").args([package, folder]))
}
