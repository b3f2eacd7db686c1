//! The Cargo workspace, and building it.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process;

pub struct Workspace {
    pub root: PathBuf,
    pub target: PathBuf,
}

/// The programs that a build produced, by name.
pub struct Built(BTreeMap<String, PathBuf>);

impl Workspace {
    /// Asks Cargo, which knows every way of moving the target folder.
    pub fn locate() -> Result<Self> {
        let json = process::read(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
        let metadata: Value =
            serde_json::from_str(&json).context("cannot read `cargo metadata`")?;
        let path = |key| {
            let path = metadata[key].as_str().map(PathBuf::from);
            path.with_context(|| format!("`cargo metadata` gave no {key}"))
        };
        Ok(Self {
            root: path("workspace_root")?,
            target: path("target_directory")?,
        })
    }

    pub fn cargo(&self, args: &[&str]) -> Command {
        let mut command = cargo();
        // A relative `CARGO_TARGET_DIR` would mean something else in the root.
        command
            .current_dir(&self.root)
            .env("CARGO_TARGET_DIR", &self.target)
            .args(args);
        command
    }

    /// Builds with the features that `cargo test --workspace` selects, so that it builds nothing again.
    pub fn build_for_tests(&self) -> Result<Built> {
        process::announce("Building", "the workspace and its tests");
        self.build(&["--workspace", "--all-targets"])
    }

    /// Builds the agent and one program of the test bed together, so that they share dependencies.
    pub fn build_release(&self, program: &str) -> Result<Built> {
        process::announce(
            "Building",
            &format!("sluice and {program}, optimised; the first time takes minutes"),
        );
        let mut selection = vec!["--package=sluice-agent", "--package=sluice-integration"];
        selection.extend(["--release", "--bin=sluice", "--bin", program]);
        self.build(&selection)
    }

    pub fn build(&self, selection: &[&str]) -> Result<Built> {
        let mut command = self.cargo(&["build", "--locked"]);
        command.arg("--message-format=json-render-diagnostics");
        let messages = process::read(command.args(selection))?;
        Ok(Built::from_messages(&messages))
    }
}

impl Built {
    fn from_messages(messages: &str) -> Self {
        let program = |line| {
            let message: Value = serde_json::from_str(line).ok()?;
            // A program's unit tests are an executable of the same name.
            if message["profile"]["test"] != false && message["target"]["kind"][0] != "test" {
                return None;
            }
            let path = message["executable"].as_str()?;
            Some((message["target"]["name"].as_str()?.to_owned(), path.into()))
        };
        Self(messages.lines().filter_map(program).collect())
    }

    /// A program of the test bed, told where the agent is.
    pub fn command(&self, program: &str) -> Result<Command> {
        let mut command = Command::new(self.path(program)?);
        self.expose(&mut command)?;
        Ok(command)
    }

    pub fn expose(&self, command: &mut Command) -> Result<()> {
        command.env("SLUICE", self.path("sluice")?);
        Ok(())
    }

    pub fn path(&self, program: &str) -> Result<&Path> {
        let path = self.0.get(program).map(PathBuf::as_path);
        path.with_context(|| format!("the build produced no program named {program}"))
    }
}

fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` set these for xtask. ring's build script watches them, and
    // would run again whenever a plain `cargo build` came in between.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_not_confused_with_its_tests() {
        let built = Built::from_messages(
            r#"{"target":{"name":"sluice"},"profile":{"test":false},"executable":"/t/sluice"}
            {"target":{"name":"sluice"},"profile":{"test":true},"executable":"/t/deps/sluice-1"}
            {"target":{"name":"demo"},"profile":{"test":false},"executable":null}
            {"reason":"build-finished","success":true}"#,
        );
        assert_eq!(built.path("sluice").unwrap(), Path::new("/t/sluice"));
        assert!(built.path("demo").is_err());
    }
}
