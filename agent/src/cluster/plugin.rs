//! Runs a kubeconfig's credential plugin, within limits.
//!
//! Its arguments, environment and output may all be secret, so no error has any of them.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::config::ExecConfig;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::json;

use crate::config::{bounded, yaml};

pub const TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the credential plugin {program:?} {problem}")]
pub struct Error {
    program: String,
    problem: String,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Option<Status>,
}

/// Has a token, or a certificate with its key in PEM.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
}

/// Blocks for up to `time_limit`.
pub fn run(exec: &ExecConfig, time_limit: Duration) -> Result<Status, Error> {
    let status = output(exec, time_limit).and_then(|output| parse(&output));
    status.map_err(|problem| {
        // Arguments are sometimes written into `command` by mistake.
        let command = exec.command.as_deref().unwrap_or_default();
        let mut words = command.split_whitespace();
        Error {
            program: words.next().unwrap_or_default().to_owned(),
            problem,
        }
    })
}

fn output(exec: &ExecConfig, time_limit: Duration) -> Result<Vec<u8>, String> {
    let deadline = Instant::now() + time_limit;
    let mut child = command(exec)
        .spawn()
        .map_err(|error| format!("cannot be started: {error}"))?;
    let stdout = child.stdout.take().expect("it is piped");
    let finished = bounded::read_to_end(stdout, time_limit)
        .and_then(|output| Ok((output, wait(&mut child, deadline)?)));
    match finished {
        Ok((output, status)) if status.success() => Ok(output),
        Ok((_, status)) => Err(format!("failed with {status}: run it by hand to see why")),
        Err(error) => {
            // The group has the programs that a script has started. It may be empty already.
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.kill();
            let _ = child.wait();
            Err(format!("was killed while its output was read: {error}"))
        }
    }
}

fn command(exec: &ExecConfig) -> Command {
    let mut command = Command::new(exec.command.as_deref().unwrap_or_default());
    command.args(exec.args.iter().flatten());
    for variable in exec.env.iter().flatten() {
        if let (Some(name), Some(value)) = (variable.get("name"), variable.get("value")) {
            command.env(name, value);
        }
    }
    let mut request = json!({
        "apiVersion": exec.api_version,
        "kind": "ExecCredential",
        "spec": { "interactive": false },
    });
    if let Some(cluster) = &exec.cluster {
        request["spec"]["cluster"] = json!(cluster);
    }
    command
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .process_group(0);
    command
}

/// A plugin may close its output and go on running.
fn wait(child: &mut Child, deadline: Instant) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if Instant::now() >= deadline {
            return Err(io::Error::other("it did not exit in time"));
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// client-go takes YAML as well as JSON.
fn parse(output: &[u8]) -> Result<Status, String> {
    let credential: ExecCredential = serde_saphyr::from_slice(output)
        .map_err(|error| format!("printed no ExecCredential: {}", yaml::describe(&error)))?;
    let is_usable = |status: &Status| {
        let has_certificate =
            status.client_certificate_data.is_some() && status.client_key_data.is_some();
        status.token.is_some() || has_certificate
    };
    let status = credential.status.filter(is_usable);
    status.ok_or_else(|| "printed neither a token nor a certificate with its key".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(text: &str) -> ExecConfig {
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", text, "hush"],
            "env": [{"name": "KEY", "value": "hush"}],
        });
        serde_json::from_value(exec).unwrap()
    }

    #[test]
    fn a_plugin_gets_its_arguments_and_environment() {
        let text = r#"echo "$KUBERNETES_EXEC_INFO" | grep -q k8s.io/v1 &&
            echo "status: {token: $0-$KEY, expirationTimestamp: '1970-01-01T00:00:09Z'}""#;
        let status = run(&script(text), TIME_LIMIT).unwrap();
        assert_eq!(status.token.as_deref(), Some("hush-hush"));
        assert_eq!(status.expiration_timestamp.unwrap().as_second(), 9);
    }

    #[test]
    fn a_bad_plugin_is_bounded_and_never_quoted() {
        let short = Duration::from_millis(200);
        for (text, time_limit, cause) in [
            ("echo hush; exit 7", TIME_LIMIT, "exit status: 7"),
            ("echo 'status: hush'", TIME_LIMIT, "line 1"),
            (
                "echo 'status: {expirationTimestamp: hush}'",
                TIME_LIMIT,
                "no ExecCredential",
            ),
            (
                "echo 'status: {clientKeyData: hush}'",
                TIME_LIMIT,
                "neither a token",
            ),
            ("yes hush", TIME_LIMIT, "limit of 1 MiB"),
            ("echo hush; sleep 600", short, "limit of 200ms"),
            ("exec >&-; sleep 600", short, "was killed"),
        ] {
            let error = run(&script(text), time_limit).err().unwrap().to_string();
            assert!(error.contains(cause), "{text}: {error}");
            assert!(!error.contains("hush"), "{text}: {error}");
        }
    }
}
