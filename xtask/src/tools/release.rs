//! Programs from the projects' own releases.

#[cfg(test)]
mod tests;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use super::programs::{
    ACTIONLINT_VERSION, ETCD_VERSION, HELM_VERSION, KIND_VERSION, KUBERNETES_VERSION, Program,
    Source,
};
use crate::process::{self, announce};

const ETCD: &str = "https://github.com/etcd-io/etcd/releases/download";
const HELM: &str = "https://get.helm.sh";
const KIND: &str = "https://github.com/kubernetes-sigs/kind/releases/download";
const ACTIONLINT: &str = "https://github.com/rhysd/actionlint/releases/download";

pub struct Releases {
    kubernetes: String,
    etcd: String,
    /// The processor, by Go's name for it.
    architecture: &'static str,
    curl: fn() -> Command,
}

impl Releases {
    pub fn from_environment() -> Result<Self> {
        let base = |variable, default: &str| {
            let mirror = env::var(variable).ok().filter(|url| !url.is_empty());
            let url = mirror.as_deref().unwrap_or(default);
            url.trim_end_matches('/').to_owned()
        };
        Ok(Self {
            kubernetes: base("SLUICE_KUBERNETES_MIRROR", "https://dl.k8s.io/release"),
            etcd: base("SLUICE_ETCD_MIRROR", ETCD),
            architecture: match env::consts::ARCH {
                "x86_64" => "amd64",
                "aarch64" => "arm64",
                other => bail!("no download is known for {other}"),
            },
            curl: || Command::new("curl"),
        })
    }

    /// The program appears in `folder` only when it is whole and its checksum is right.
    pub fn fetch(&self, Program(name, source): Program, folder: &Path) -> Result<()> {
        // A fixed name, so that the next run clears what Ctrl-C left of this one.
        let staging = folder.join(".partial");
        if staging.exists() {
            fs::remove_dir_all(&staging)?;
        }
        fs::create_dir(&staging)?;
        let (staged, architecture) = (staging.join(name), self.architecture);
        match source {
            Source::Kubernetes => {
                let url = format!(
                    "{}/v{KUBERNETES_VERSION}/bin/linux/{architecture}/{name}",
                    self.kubernetes
                );
                self.download(&url, &format!("{url}.sha256"), &staged)?;
            }
            Source::Etcd => {
                let release = format!("{}/v{ETCD_VERSION}", self.etcd);
                let stem = format!("etcd-v{ETCD_VERSION}-linux-{architecture}");
                let url = format!("{release}/{stem}.tar.gz");
                let sums = format!("{release}/SHA256SUMS");
                self.extract(&url, &sums, &format!("{stem}/{name}"), &staging)?;
            }
            Source::Helm => {
                let url = format!("{HELM}/helm-v{HELM_VERSION}-linux-{architecture}.tar.gz");
                let member = format!("linux-{architecture}/{name}");
                self.extract(&url, &format!("{url}.sha256sum"), &member, &staging)?;
            }
            Source::Kind => {
                let url = format!("{KIND}/v{KIND_VERSION}/{name}-linux-{architecture}");
                self.download(&url, &format!("{url}.sha256sum"), &staged)?;
            }
            Source::Actionlint => {
                let stem =
                    format!("{ACTIONLINT}/v{ACTIONLINT_VERSION}/{name}_{ACTIONLINT_VERSION}");
                let url = format!("{stem}_linux_{architecture}.tar.gz");
                self.extract(&url, &format!("{stem}_checksums.txt"), name, &staging)?;
            }
            Source::Debian(package) => bail!("the package {package} did not provide it"),
        }
        fs::set_permissions(&staged, PermissionsExt::from_mode(0o755))?;
        fs::rename(staged, folder.join(name))?;
        Ok(fs::remove_dir_all(staging)?)
    }

    /// Downloads an archive, and puts one of its files directly into `folder`.
    fn extract(&self, url: &str, checksums_url: &str, member: &str, folder: &Path) -> Result<()> {
        self.download(url, checksums_url, &folder.join("archive"))?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--gzip", "--no-same-owner", "--file=archive"]);
        let depth = member.matches('/').count();
        tar.arg(format!("--strip-components={depth}"));
        process::run(tar.arg(member).current_dir(folder))
    }

    fn download(&self, url: &str, checksums_url: &str, path: &Path) -> Result<()> {
        announce("Downloading", url);
        let checksums = process::read(self.curl(checksums_url).args(["--silent", "--show-error"]))?;
        let name = url.rsplit('/').next().unwrap_or(url);
        let published = checksum(&checksums, name)
            .with_context(|| format!("{checksums_url} has no checksum for {name}"))?;
        let mut curl = self.curl(url);
        process::run(curl.args(["--progress-bar", "--output"]).arg(path))?;
        let output = process::read(Command::new("sha256sum").stdin(fs::File::open(path)?))?;
        let actual = checksum(&output, "-").context("sha256sum printed no checksum")?;
        ensure!(
            actual.eq_ignore_ascii_case(published),
            "{url} has the checksum {actual}, but {published} is published"
        );
        Ok(())
    }

    fn curl(&self, url: &str) -> Command {
        let mut command = (self.curl)();
        command.args(["--fail", "--location", "--proto-redir", "=https"]);
        command.args(["--retry", "3"]);
        // Gives up on a dead connection, however long a live one takes.
        command.args(["--connect-timeout", "30"]);
        command.args(["--speed-limit", "1", "--speed-time", "60"]);
        command.args(["--url", url]);
        command
    }
}

/// Kubernetes publishes a bare checksum per file, and etcd one list in `sha256sum`'s format.
fn checksum<'a>(listing: &'a str, name: &str) -> Option<&'a str> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let sum = words
            .next()
            .filter(|sum| sum.len() == 64 && sum.chars().all(|c| c.is_ascii_hexdigit()))?;
        words
            .next()
            .is_none_or(|file| file.trim_start_matches('*') == name)
            .then_some(sum)
    })
}
