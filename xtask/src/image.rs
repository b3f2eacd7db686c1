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
use crate::tools::Tools;
use crate::workspace::Workspace;

const DEFAULT_NAME: &str = concat!("localhost/sluice:", env!("CARGO_PKG_VERSION"));

/// The most that an image of the release build may weigh.
const BUDGET_BYTES: u64 = 10_000_000;

/// Has glibc's allocator give back what an audit or a list has used.
///
/// - `arena_max`: with few cores, threads would share arenas, and each audit would fill another.
/// - `top_pad`: setting it also keeps the thresholds for trimming and mapping from rising.
/// - `mxfast`: a chunk in a fast bin counts as used, and keeps its arena from being trimmed.
pub const GLIBC_TUNABLES: &str =
    "glibc.malloc.arena_max=64:glibc.malloc.top_pad=16384:glibc.malloc.mxfast=0";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The name under which the image is imported. The drill's has `-drill` after the repository
    #[arg(long, value_name = "REGISTRY/REPOSITORY:TAG", default_value = DEFAULT_NAME)]
    name: String,
    /// Pack this static program instead of building the agent, and leave the drill's image out
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Where to write the archive. The drill's goes beside it [default: target/images/sluice.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// What an image holds.
#[derive(Clone, Copy)]
pub struct Program {
    package: &'static str,
    name: &'static str,
    environment: &'static [(&'static str, &'static str)],
}

pub const AGENT: Program = Program {
    package: "sluice-agent",
    name: "sluice",
    environment: &[("GLIBC_TUNABLES", GLIBC_TUNABLES)],
};

const DRILL: Program = Program {
    package: "sluice-drill",
    name: "sluice-drill",
    environment: &[],
};

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let tag = archive::tag_of(&options.name)?;
    let default = workspace.target.join("images/sluice.tar");
    let output = options.output.as_deref().unwrap_or(&default);
    let binary = options.binary.as_deref();
    make(workspace, AGENT, binary, &[&options.name], output)?;
    if binary.is_some() {
        return Ok(());
    }
    let (name, output) = beside(&options.name, tag, output);
    make(workspace, DRILL, None, &[&name], &output)
}

/// The drill's name and file, from the agent's. The plugin derives the name in the same way.
fn beside(name: &str, tag: &str, output: &Path) -> (String, PathBuf) {
    let repository = &name[..name.len() - tag.len() - 1];
    let stem = output.file_stem().unwrap_or_default().display();
    let output = output.with_file_name(format!("{stem}-drill.tar"));
    (format!("{repository}-drill:{tag}"), output)
}

/// Writes a program's image, from `binary` or else from a release build.
pub fn make(
    workspace: &Workspace,
    program: Program,
    binary: Option<&Path>,
    names: &[&str],
    output: &Path,
) -> Result<()> {
    let path = binary.map_or_else(|| build(workspace, program), |path| Ok(path.to_owned()))?;
    let executable = Executable::read(&path)?;
    ensure!(
        executable.is_static,
        "{path:?} needs shared libraries, and the image has none; link it with `-C target-feature=+crt-static`"
    );
    let mut image = Image::new(&format!("/{}", program.name), executable);
    for (name, value) in program.environment {
        image.set_variable(name, value);
    }
    let written = image.write(names, output)?;
    let megabytes = written.bytes as f64 / 1e6;
    ensure!(
        binary.is_some() || written.bytes < BUDGET_BYTES,
        "the image has grown to {megabytes:.1} MB, past its budget"
    );
    let (output, digest) = (output.display(), written.digest);
    announce("Packed", &format!("{output} ({megabytes:.1} MB, {digest})"));
    Ok(())
}

/// One program at a time, so that the agent gets no feature that only another one needs.
pub fn build(workspace: &Workspace, Program { package, name, .. }: Program) -> Result<PathBuf> {
    Tools::provide(workspace, &[])?;
    let subject = format!("{name}, static and optimised; the first time takes minutes");
    announce("Building", &subject);
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let host = process::read(Command::new(rustc).args(["--print", "host-tuple"]))?;
    let host = host.trim();
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let cargo_home = cargo_home.context("cannot find Cargo's home; set CARGO_HOME")?;
    // Panic messages name the dependencies' files, whose place differs from user to user.
    let remap = format!("--remap-path-prefix={}=/cargo", cargo_home.display());
    let mut flags = vec!["-Ctarget-feature=+crt-static", &remap];
    // Relocations are read once and stay resident. Packed, they take 0.7 MiB less.
    let glibc = process::read(Command::new("getconf").arg("GNU_LIBC_VERSION"));
    if glibc.is_ok_and(|glibc| reads_packed_relocations(&glibc)) {
        flags.push("-Clink-arg=-Wl,-z,pack-relative-relocs");
    }
    // With --target, the flags leave out the build scripts and macros, which cannot be static.
    let mut cargo = workspace.cargo(&["build", "--locked", "--release", "--target", host]);
    cargo.args(["--package", package]);
    cargo.env("OPENSSL_STATIC", "1");
    process::run(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))?;
    Ok(workspace.target.join(host).join("release").join(name))
}

/// With an older glibc, the program would link and then crash.
fn reads_packed_relocations(glibc: &str) -> bool {
    let numbers = glibc
        .trim()
        .split([' ', '.'])
        .filter_map(|it| it.parse::<u32>().ok());
    numbers.ge([2, 36])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dockerfile_and_the_manual_tune_the_allocator_as_the_image_does() {
        let setting = format!("GLIBC_TUNABLES={GLIBC_TUNABLES}\n");
        assert!(include_str!("../../Dockerfile").contains(&setting));
        assert!(include_str!("../../docs/install.md").contains(&setting));
    }

    #[test]
    fn relocations_are_packed_from_glibc_2_36_on() {
        let versions = ["glibc 2.9\n", "glibc 2.35\n", "glibc 2.36\n", "glibc 3.0\n"];
        let packed = versions.map(reads_packed_relocations);
        assert_eq!(packed, [false, false, true, true]);
    }

    #[test]
    fn the_drills_image_is_named_after_the_agents() {
        let name = "registry.example:5000/net/sluice:1.2";
        let tag = archive::tag_of(name).unwrap();
        let (name, output) = beside(name, tag, Path::new("dist/sluice-arm64.tar"));
        assert_eq!(name, "registry.example:5000/net/sluice-drill:1.2");
        assert_eq!(output, Path::new("dist/sluice-arm64-drill.tar"));
    }
}
