//! `cargo xtask demo`

use std::ffi::OsString;

use anyhow::Result;

use crate::process;
use crate::tools::{self, Tools};
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED])?;
    // The demo prints times, which a debug build would inflate.
    let built = workspace.build_release("demo")?;
    let mut command = built.command("demo")?;
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}
