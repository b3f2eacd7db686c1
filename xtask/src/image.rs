//! `cargo xtask image`

mod archive;
mod elf;
pub mod fixtures;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::archive::Image;
use self::elf::Executable;
use crate::process::{self, announce};
use crate::workspace::Workspace;

const DEFAULT_NAME: &str = concat!("localhost/sluice:", env!("CARGO_PKG_VERSION"));

/// The most that an image of the release build may weigh.
const BUDGET_BYTES: u64 = 10_000_000;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The name under which the image is imported
    #[arg(long, value_name = "REGISTRY/REPOSITORY:TAG", default_value = DEFAULT_NAME)]
    name: String,
    /// Pack this static program instead of building the agent
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Where to write the archive [default: target/images/sluice.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    archive::tag_of(&options.name)?;
    let default = workspace.target.join("images/sluice.tar");
    let output = options.output.as_deref().unwrap_or(&default);
    make(
        workspace,
        options.binary.as_deref(),
        &[&options.name],
        output,
    )
}

/// Writes the agent's image, from `binary` or else from a release build.
pub fn make(
    workspace: &Workspace,
    binary: Option<&Path>,
    names: &[&str],
    output: &Path,
) -> Result<()> {
    let path = binary.map_or_else(|| build(workspace), |path| Ok(path.to_owned()))?;
    let agent = Executable::read(&path)?;
    ensure!(
        agent.is_static,
        "{path:?} needs shared libraries, and the image has none; link it with `-C target-feature=+crt-static`"
    );
    let written = Image::new("/sluice", agent).write(names, output)?;
    let megabytes = written.bytes as f64 / 1e6;
    ensure!(
        binary.is_some() || written.bytes < BUDGET_BYTES,
        "the image has grown to {megabytes:.1} MB, past its budget"
    );
    let (output, digest) = (output.display(), written.digest);
    announce("Packed", &format!("{output} ({megabytes:.1} MB, {digest})"));
    Ok(())
}

/// Builds the agent as the image has it.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    announce(
        "Building",
        "sluice, static and optimised; the first time takes minutes",
    );
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let host = process::read(Command::new(rustc).args(["--print", "host-tuple"]))?;
    let host = host.trim();
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let cargo_home = cargo_home.context("cannot find Cargo's home; set CARGO_HOME")?;
    // Panic messages name the dependencies' files, whose place differs from user to user.
    let remap = format!("--remap-path-prefix={}=/cargo", cargo_home.display());
    let flags = ["-Ctarget-feature=+crt-static", &remap].join("\x1f");
    // With --target, the flags leave out the build scripts and macros, which cannot be static.
    let mut cargo = workspace.cargo(&["build", "--locked", "--release", "--target", host]);
    cargo.arg("--package=sluice-agent");
    process::run(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags))?;
    Ok(workspace.target.join(host).join("release/sluice"))
}
