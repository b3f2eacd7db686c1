//! `cargo xtask bench`, `demo` and `differential`, which each run one program of the test bed.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::tools::{self, Tools};
use crate::workspace::Workspace;
use crate::{image, process};

pub fn bench(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED, tools::KUBE_PROXY])?;
    // The static agent is the one that users run, and its memory differs.
    let agent = image::build(workspace, image::AGENT)?;
    process::announce("Building", "the benchmark");
    let built = workspace.build(&["--release", "--package=sluice-integration", "--bin=bench"])?;
    let mut command = Command::new(built.path("bench")?);
    command.env("SLUICE", agent);
    command.env("SLUICE_TUNABLES", image::GLIBC_TUNABLES);
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}

pub fn demo(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED])?;
    // The demo prints times, which a debug build would inflate.
    let built = workspace.build_release("demo")?;
    let mut command = built.command("demo")?;
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}

pub fn differential(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED, tools::KUBE_PROXY])?;
    // Debug assertions catch more, and the tests have built all this already.
    let built = workspace.build_for_tests()?;
    let mut command = built.command("differential")?;
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}
