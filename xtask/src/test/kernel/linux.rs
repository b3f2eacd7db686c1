//! The guest's kernel, from Debian's package.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::packages::{Packages, unpack};
use crate::process;

const KERNEL_NAMES: &str = r"^linux-image-6\.1\.0-[0-9]+-amd64$";

/// Netfilter, IPVS, bridges, veths, dummy links and the lookup of sockets, and what they depend on.
const MODULE_PATHS: &[&str] = &[
    "/netfilter/",
    "/net/bridge/",
    "/net/802/",
    "/net/llc/",
    "/dummy.ko",
    "/veth.ko",
    "/inet_diag.ko",
    "/tcp_diag.ko",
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

/// Of the lines of `apt-cache search`, the name with the highest build number.
fn newest(names: &str) -> Option<&str> {
    let names = names.lines().filter_map(|line| line.split(' ').next());
    names.max_by_key(|name| name.rsplit('-').nth(1)?.parse::<u32>().ok())
}

impl Kernel {
    /// The kernel in `package`, or else the newest build of Debian's 6.1.
    pub fn provide(packages: &Packages, package: Option<&Path>) -> Result<Self> {
        if let Some(package) = package {
            let folder = packages.scratch_folder()?;
            unpack(package, folder.path())?;
            let root = folder.path().to_owned();
            return Self::find(&root, Some(folder));
        }
        let root = packages.provide("linux-6.1", || {
            let mut search = packages.apt("apt-cache");
            let names = process::read(search.args(["search", "--names-only", KERNEL_NAMES]))?;
            let name = newest(&names).context("apt offers no Linux 6.1, which is in Debian 12")?;
            Ok(vec![name.to_owned()])
        });
        let advice = "cannot get Linux 6.1; give a kernel's package with --kernel=FILE.deb";
        Self::find(&root.context(advice)?, None)
    }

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
