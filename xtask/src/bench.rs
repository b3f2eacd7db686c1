//! `cargo xtask bench`

use std::ffi::OsString;

use anyhow::Result;

use crate::process;
use crate::tools::{self, Tools};
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED, tools::KUBE_PROXY])?;
    // Only an optimised build is worth measuring.
    let built = workspace.build_release("bench")?;
    let mut command = built.command("bench")?;
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}
