//! The guest's kernel and the emulator, from Debian's packages.
//!
//! They are unpacked and never installed: a kernel would change how this
//! machine boots, and QEMU can conflict with what the machine has.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::{Builder, NamedTempFile, TempDir};
use walkdir::WalkDir;

use crate::process::{self, announce};

const KERNEL_NAMES: &str = r"^linux-image-6\.1\.0-[0-9]+-amd64$";

/// Netfilter, bridges and veths, and what they depend on.
const MODULE_PATHS: &[&str] = &[
    "/netfilter/",
    "/net/bridge/",
    "/net/802/",
    "/net/llc/",
    "/veth.ko",
    "crc32c",
];

pub struct Kernel {
    /// What `uname -r` prints.
    pub release: String,
    pub image: PathBuf,
    pub modules: Vec<PathBuf>,
    /// Holds the files of a package that the user gave.
    _folder: Option<TempDir>,
}

pub struct Packages {
    cache: PathBuf,
}

impl Packages {
    pub fn new(cache: PathBuf) -> Result<Self> {
        let lists = cache.join("apt/lists/partial");
        fs::create_dir_all(&lists).with_context(|| format!("cannot create {lists:?}"))?;
        Ok(Self { cache })
    }

    pub fn scratch(&self, prefix: &str) -> Result<NamedTempFile> {
        Ok(Builder::new().prefix(prefix).tempfile_in(&self.cache)?)
    }

    /// The kernel in `package`, or else the newest build of Debian's 6.1.
    pub fn kernel(&self, package: Option<&Path>) -> Result<Kernel> {
        if let Some(package) = package {
            let folder = TempDir::new_in(&self.cache)?;
            unpack(package, folder.path())?;
            let root = folder.path().to_owned();
            return Kernel::find(&root, Some(folder));
        }
        let root = self.provide("linux-6.1", || {
            let mut search = self.apt("apt-cache");
            let names = process::read(search.args(["search", "--names-only", KERNEL_NAMES]))?;
            let name = newest(&names).context("apt offers no Linux 6.1, which is in Debian 12")?;
            Ok(vec![name.to_owned()])
        });
        let advice = "cannot get Linux 6.1; give a kernel's package with --kernel=FILE.deb";
        Kernel::find(&root.context(advice)?, None)
    }

    /// A folder with QEMU, and with those of its dependencies that this machine lacks.
    pub fn emulator(&self) -> Result<PathBuf> {
        let root = self.provide("qemu", || {
            let mut trial = self.apt("apt-get");
            trial.args(["install", "--simulate", "--no-install-recommends"]);
            let plan = process::read(trial.arg("qemu-system-x86"))?;
            let name = |line: &str| Some(line.strip_prefix("Inst ")?.split(' ').next()?.to_owned());
            Ok(plan.lines().filter_map(name).collect())
        });
        root.context("cannot get QEMU; put qemu-system-x86_64 on PATH")
    }

    /// The folder gets its name last, so one that exists is complete.
    fn provide(&self, name: &str, packages: impl Fn() -> Result<Vec<String>>) -> Result<PathBuf> {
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
    fn apt(&self, program: &str) -> Command {
        let state = self.cache.join("apt");
        let mut command = Command::new(program);
        command
            .arg("--quiet=2")
            .arg(format!("-oDir::Cache={}", state.display()))
            .arg(format!("-oDir::State::Lists={}/lists", state.display()));
        command
    }
}

fn unpack(package: &Path, folder: &Path) -> Result<()> {
    let mut dpkg = Command::new("dpkg-deb");
    process::run(dpkg.arg("--extract").args([package, folder]))
}

/// Of the lines of `apt-cache search`, the name with the highest build number.
fn newest(names: &str) -> Option<&str> {
    let names = names.lines().filter_map(|line| line.split(' ').next());
    names.max_by_key(|name| name.rsplit('-').nth(1)?.parse::<u32>().ok())
}

impl Kernel {
    fn find(root: &Path, folder: Option<TempDir>) -> Result<Self> {
        let (mut image, mut modules) = (None, Vec::new());
        for entry in WalkDir::new(root) {
            let path = entry?.into_path();
            let inside = path.strip_prefix(root)?.to_string_lossy().into_owned();
            if let Some(release) = inside.strip_prefix("boot/vmlinuz-") {
                image = Some((release.to_owned(), path));
            } else if inside.contains(".ko") && MODULE_PATHS.iter().any(|p| inside.contains(p)) {
                modules.push(path);
            }
        }
        let (release, image) = image.context("the package has no boot/vmlinuz-*")?;
        ensure!(!modules.is_empty(), "the package has no netfilter modules");
        Ok(Self {
            release,
            image,
            modules,
            _folder: folder,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn builds_are_ordered_as_numbers() {
        let names = "linux-image-6.1.0-9-amd64 - Linux\nlinux-image-6.1.0-47-amd64 - Linux\n\
                     linux-image-6.1.0-5-amd64 - Linux\n";
        assert_eq!(newest(names), Some("linux-image-6.1.0-47-amd64"));
        assert_eq!(newest(""), None);
    }
}
