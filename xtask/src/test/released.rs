//! The last release's agent, built from this repository's history for the upgrade test.
//!
//! Built alone, it would compile every dependency again, with other features. So it becomes an
//! example in a copy of today's workspace: Cargo then picks the features that the tests have.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{self, announce};
use crate::workspace::Workspace;

/// `released.toml` lists the dependencies of this commit's agent.
const COMMIT: &str = "617964ff8073f591136b3035f20058c98c6597af";
const NAME: &str = "sluice-released";

/// Builds it unless an earlier run has. Build the tests first, so that it finds their dependencies.
pub fn provide(workspace: &Workspace) -> Result<PathBuf> {
    let tools = workspace.target.join("tools");
    let agent = tools.join(format!("sluice-{COMMIT:.7}"));
    if agent.exists() {
        return Ok(agent);
    }
    announce("Building", &format!("the released agent, {COMMIT:.7}"));
    fs::create_dir_all(&tools)?;
    let scratch = tempfile::tempdir_in(tools)?;
    extract(workspace, &scratch.path().join("source"))?;
    let manifest = copy_workspace(workspace, &scratch.path().join("workspace"))?;
    let mut build = workspace.cargo(&["build", "--workspace", "--example", NAME]);
    process::run(build.arg("--manifest-path").arg(manifest))?;
    let built = workspace.target.join("debug/examples").join(NAME);
    fs::rename(&built, &agent).with_context(|| format!("cannot move {built:?}"))?;
    Ok(agent)
}

fn extract(workspace: &Workspace, folder: &Path) -> Result<()> {
    let mut git = Command::new("git");
    git.current_dir(&workspace.root).args(["archive", COMMIT]);
    let archive = git.output().context("cannot start `git`")?;
    ensure!(
        archive.status.success(),
        "the upgrade test needs the commit {COMMIT:.7}, and git says: {}\n\
         In a shallow clone, run `git fetch --unshallow`",
        String::from_utf8_lossy(&archive.stderr).trim()
    );
    tar::Archive::new(&*archive.stdout).unpack(folder)?;
    // A lock file cannot hold two `sluice-proto` of one version.
    let manifest = folder.join("Cargo.toml");
    let text = fs::read_to_string(&manifest)?;
    Ok(fs::write(
        manifest,
        text.replace(r#""0.1.0""#, r#""0.0.0""#),
    )?)
}

/// Links to today's members, and adds one. Returns the manifest.
fn copy_workspace(workspace: &Workspace, folder: &Path) -> Result<PathBuf> {
    let member = folder.join(NAME);
    fs::create_dir_all(&member)?;
    fs::write(member.join("Cargo.toml"), include_str!("released.toml"))?;
    for entry in fs::read_dir(&workspace.root)? {
        let entry = entry?;
        if entry.path().join("Cargo.toml").exists() {
            symlink(entry.path(), folder.join(entry.file_name()))?;
        }
    }
    fs::copy(workspace.root.join("Cargo.lock"), folder.join("Cargo.lock"))?;
    let text = fs::read_to_string(workspace.root.join("Cargo.toml"))?;
    let text = text.replace("\nmembers = [", &format!("\nmembers = [{NAME:?}, "));
    let profile = format!("[profile.dev.package.{NAME}]\ndebug = false\nincremental = false\n");
    let manifest = folder.join("Cargo.toml");
    fs::write(&manifest, format!("{text}\n{profile}"))?;
    Ok(manifest)
}
