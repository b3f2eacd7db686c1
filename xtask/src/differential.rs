//! `cargo xtask differential`

use std::ffi::OsString;

use anyhow::Result;

use crate::process;
use crate::tools::{self, Tools};
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let tools = Tools::provide(workspace, &[tools::TEST_BED, tools::KUBE_PROXY])?;
    // Debug assertions catch more, and the tests have built all this already.
    let built = workspace.build_for_tests()?;
    let mut command = built.command("differential")?;
    tools.expose(&mut command)?;
    process::hand_over(command.args(args))
}
