//! Runs a kubeconfig's credential plugin, within limits.
//!
//! Its arguments, environment and output may all be secret, so no error has any of them.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::{self, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Error, Issued};
use crate::bounded::Limits;
use crate::kubeconfig::format::Exec;
use crate::{Caller, yaml};

#[derive(PartialEq)]
pub struct Plugin {
    exec: Exec,
    /// What `provideClusterInfo` provides.
    cluster: Option<Value>,
}

#[derive(Default, Deserialize)]
struct ExecCredential {
    status: Option<Issued>,
}

impl Plugin {
    pub fn new(exec: &Exec, cluster: Value) -> Result<Self, String> {
        let modes = ["", "Never", "IfAvailable", "Always"];
        if !modes.contains(&&*exec.interactive_mode) {
            return Err("`interactiveMode` must be Never, IfAvailable or Always".to_owned());
        }
        if !exec.command.is_set() {
            return Err("its `exec` has no `command`".to_owned());
        }
        if exec.env.iter().any(|variable| !variable.name.is_set()) {
            return Err("a variable in the `env` of its `exec` has no `name`".to_owned());
        }
        Ok(Self {
            exec: exec.clone(),
            cluster: exec.provide_cluster_info.then_some(cluster),
        })
    }

    /// Blocks.
    pub(super) fn run(&self, caller: Caller, limits: Limits) -> Result<Issued, Error> {
        let output = self.output(caller, limits);
        output.and_then(|output| parse(&output)).map_err(|problem| {
            // Arguments are sometimes written into `command` by mistake.
            let mut words = self.exec.command.name.split_whitespace();
            Error::Exec {
                program: words.next().unwrap_or_default().to_owned(),
                problem,
            }
        })
    }

    fn output(&self, caller: Caller, limits: Limits) -> Result<Vec<u8>, String> {
        let deadline = limits.time.map(|time| Instant::now() + time);
        let started = self.command(caller)?.spawn();
        let mut child = started.map_err(|error| self.describe_failed_start(&error))?;
        let stdout = child.stdout.take().expect("it is piped");
        let finished = limits
            .read_output(stdout)
            .and_then(|output| Ok((output, wait(&mut child, deadline)?)));
        match finished {
            Ok((output, status)) if status.success() => Ok(output),
            Ok((_, status)) => Err(format!("failed with {status}: run it by hand to see why")),
            Err(error) => {
                kill(&mut child);
                Err(format!("was killed while its output was read: {error}"))
            }
        }
    }

    fn command(&self, caller: Caller) -> Result<Command, String> {
        let has_terminal = caller == Caller::Kubectl && io::stdin().is_terminal();
        let is_interactive = match &*self.exec.interactive_mode {
            "Always" if !has_terminal => {
                return Err("needs a terminal, as its `interactiveMode` is Always".to_owned());
            }
            "Never" => false,
            _ => has_terminal,
        };
        let mut request = json!({
            "apiVersion": &*self.exec.api_version,
            "kind": "ExecCredential",
            "spec": { "interactive": is_interactive },
        });
        if let Some(cluster) = &self.cluster {
            request["spec"]["cluster"] = cluster.clone();
        }
        let mut command = Command::new(self.program());
        command.args(&self.exec.args);
        for variable in &self.exec.env {
            command.env(&*variable.name, &*variable.value);
        }
        command.env("KUBERNETES_EXEC_INFO", request.to_string());
        command.stdout(Stdio::piped());
        if !is_interactive {
            command.stdin(Stdio::null());
        }
        // A user must see where to log in, and Ctrl-C must reach the plugin.
        if caller == Caller::Agent {
            command.stderr(Stdio::null());
            #[cfg(unix)]
            std::os::unix::process::CommandExt::process_group(&mut command, 0);
        }
        Ok(command)
    }

    /// A name without a slash is looked up in PATH.
    fn program(&self) -> PathBuf {
        let command = &self.exec.command;
        match command.name.contains(path::is_separator) {
            true => command.path(),
            false => PathBuf::from(&*command.name),
        }
    }

    fn describe_failed_start(&self, error: &io::Error) -> String {
        let hint = self.exec.install_hint.replace(char::is_control, " ");
        match error.kind() == ErrorKind::NotFound && !hint.is_empty() {
            true => format!("cannot be started: {error}. {}", hint.trim()),
            false => format!("cannot be started: {error}"),
        }
    }
}

/// A plugin may close its output and go on running.
fn wait(child: &mut Child, deadline: Option<Instant>) -> io::Result<ExitStatus> {
    let Some(deadline) = deadline else {
        return child.wait();
    };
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

fn kill(child: &mut Child) {
    // If it leads a group, that has the programs that a script has started.
    #[cfg(unix)]
    {
        use rustix::process::{Pid, Signal, kill_process_group};
        let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
    }
    let _ = child.kill();
    let _ = child.wait();
}

/// client-go takes YAML as well as JSON.
fn parse(output: &[u8]) -> Result<Issued, String> {
    let credential: ExecCredential =
        yaml::read(output).map_err(|problem| format!("printed no ExecCredential: {problem}"))?;
    let issued = credential.status.unwrap_or_default();
    let has_certificate = issued.client_certificate_data.is_set();
    if has_certificate != issued.client_key_data.is_set() {
        return Err("printed only one of a certificate and its key".to_owned());
    }
    if !has_certificate && !issued.token.is_set() {
        return Err("printed neither a token nor a certificate with its key".to_owned());
    }
    Ok(issued)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(30);

    fn run(text: &str, time: Duration) -> Result<Issued, Error> {
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", text, "hush"],
            "env": [{"name": "KEY", "value": "hush"}],
        });
        let plugin = Plugin::new(&serde_json::from_value(exec).unwrap(), Value::Null).unwrap();
        let limits = Limits {
            time: Some(time),
            ..Caller::Agent.exec_limits()
        };
        plugin.run(Caller::Agent, limits)
    }

    #[test]
    fn a_plugin_gets_its_arguments_and_environment() {
        let text = r#"echo "$KUBERNETES_EXEC_INFO" | grep -q k8s.io/v1 &&
            echo "status: {token: $0-$KEY, expirationTimestamp: '1970-01-01T00:00:09Z'}""#;
        let issued = run(text, LONG).unwrap();
        assert_eq!(issued.token.get(), Some("hush-hush"));
        assert_eq!(issued.expiration_timestamp.unwrap().as_second(), 9);
    }

    #[test]
    fn a_bad_plugin_is_bounded_and_never_quoted() {
        let short = Duration::from_millis(200);
        for (text, time_limit, cause) in [
            ("echo hush; exit 7", LONG, "exit status: 7"),
            ("echo 'status: hush'", LONG, "line 1"),
            (
                "echo 'status: {expirationTimestamp: hush}'",
                LONG,
                "no ExecCredential",
            ),
            ("echo 'status: {clientKeyData: hush}'", LONG, "only one"),
            (r#"echo 'status: {token: ""}'"#, LONG, "neither a token"),
            ("yes hush", LONG, "limit of 1 MiB"),
            ("echo hush; sleep 600", short, "limit of 200ms"),
            ("exec >&-; sleep 600", short, "was killed"),
        ] {
            let error = run(text, time_limit).err().unwrap().to_string();
            assert!(error.contains(cause), "{text}: {error}");
            assert!(!error.contains("hush"), "{text}: {error}");
        }
    }

    #[test]
    fn a_missing_plugin_comes_with_its_hint() {
        let exec = json!({"command": "/missing/login", "installHint": "Ask\u{1b}the\nadmin\n"});
        let plugin = Plugin::new(&serde_json::from_value(exec).unwrap(), Value::Null).unwrap();
        let outcome = plugin.run(Caller::Agent, Caller::Agent.exec_limits());
        let error = outcome.err().unwrap().to_string();
        assert!(error.ends_with(". Ask the admin"), "{error}");
    }
}
