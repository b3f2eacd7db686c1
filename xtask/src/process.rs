//! Running other programs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Announces a step in the style of Cargo's own lines.
pub fn announce(verb: &str, subject: &str) {
    eprintln!("{verb:>12} {subject}");
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot start `{}`", line(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", line(command));
    Ok(())
}

/// Returns what the program printed. Its stderr stays on the terminal.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start `{}`", line(command)))?;
    let status = output.status;
    ensure!(status.success(), "`{}` failed ({status})", line(command));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Becomes the program, so that signals reach it, the shell waits for its
/// clean-up, and its exit status is ours. Returns only on failure.
pub fn hand_over(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot start `{}`", line(command)))
}

pub fn is_root() -> Result<bool> {
    // A process's folder belongs to its effective user.
    Ok(fs::metadata("/proc/self")?.uid() == 0)
}

fn line(command: &Command) -> String {
    let mut words = vec![command.get_program()];
    words.extend(command.get_args());
    words.join(" ".as_ref()).display().to_string()
}

pub fn is_ci() -> bool {
    std::env::var_os("CI").is_some_and(|value| !value.is_empty())
}
