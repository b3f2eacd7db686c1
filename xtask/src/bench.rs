//! `cargo xtask bench`

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::tools::{self, Tools};
use crate::workspace::Workspace;
use crate::{image, process};

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED, tools::KUBE_PROXY])?;
    // The static agent is the one that users run, and its memory differs.
    let agent = image::build(workspace, image::AGENT)?;
    process::announce("Building", "the benchmark");
    let built = workspace.build(&["--release", "--package=sluice-integration", "--bin=bench"])?;
    let mut command = Command::new(built.path("bench")?);
    command.env("SLUICE", agent);
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}
