//! The cluster's API, with every permission.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request};

use super::{items, run};
use crate::sandbox;

/// Requests go through one `kubectl proxy`: it takes any kubeconfig, and polling stays cheap.
pub struct Api {
    kubeconfig: PathBuf,
    home: PathBuf,
    proxy: Tunnel,
}

/// A local port that a running kubectl passes on, until this is dropped.
pub struct Tunnel {
    pub address: SocketAddr,
    kubectl: Child,
    agent: Agent,
}

impl Api {
    pub(super) fn connect(kubeconfig: PathBuf, home: &Path) -> Self {
        let mut kubectl = command(&sandbox::program("kubectl"), &kubeconfig, home);
        Self {
            proxy: Tunnel::open(kubectl.args(["proxy", "--port=0"])),
            kubeconfig,
            home: home.to_owned(),
        }
    }

    /// A command whose `KUBECONFIG` is this cluster's. `program` is a name on `PATH`, or a full path.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let program = sandbox::program(&program.as_ref().to_string_lossy());
        command(&program, &self.kubeconfig, &self.home)
    }

    /// Runs a kubectl that must succeed, and returns its standard output.
    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        run(self.command("kubectl").args(arguments))
    }

    pub fn port_forward(&self, namespace: &str, pod: &str, port: u16) -> Tunnel {
        let mut kubectl = self.command("kubectl");
        kubectl.args(["port-forward", "--address=127.0.0.1", "-n", namespace, pod]);
        Tunnel::open(kubectl.arg(format!(":{port}")))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.json(Method::GET, path, "application/json", None)
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        items(&self.get(path)["items"]).cloned().collect()
    }

    /// Adds an object to the collection at `path`.
    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.json(Method::POST, path, "application/json", Some(object))
    }

    /// Sends a JSON merge patch.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        let format = "application/merge-patch+json";
        self.json(Method::PATCH, path, format, Some(patch))
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.json(Method::DELETE, path, "application/json", None);
    }

    #[track_caller]
    fn json(&self, method: Method, path: &str, format: &str, body: Option<&Value>) -> Value {
        let body = body.map(Value::to_string).unwrap_or_default();
        let answer = self.proxy.send(method, path, format, body);
        serde_json::from_str(&answer).expect("a response in JSON")
    }
}

fn command(program: &Path, kubeconfig: &Path, home: &Path) -> Command {
    let mut command = sandbox::command(program);
    command.env("KUBECONFIG", kubeconfig).env("HOME", home);
    command
}

impl Tunnel {
    fn open(command: &mut Command) -> Self {
        let mut kubectl = command.stdout(Stdio::piped()).spawn().expect("run kubectl");
        let mut output = BufReader::new(kubectl.stdout.take().expect("a pipe"));
        let mut line = String::new();
        output.read_line(&mut line).expect("read from kubectl");
        // It goes on to report each connection.
        thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        let address = line.split_whitespace().find_map(|word| word.parse().ok());
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(120)));
        Self {
            address: address.unwrap_or_else(|| panic!("{command:?} gave no address: {line}")),
            kubectl,
            agent: config.build().into(),
        }
    }

    /// The body of an HTTP response, which must be a success.
    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        self.send(Method::GET, path, "text/plain", String::new())
    }

    #[track_caller]
    fn send(&self, method: Method, path: &str, format: &str, body: String) -> String {
        let what = format!("{method} {path}");
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address))
            .header("Content-Type", format)
            .body(body);
        let response = self.agent.run(request.expect("a valid request"));
        let mut response = response.unwrap_or_else(|error| panic!("{what}: {error}"));
        let body = response.body_mut().read_to_string().expect("a whole body");
        assert!(response.status().is_success(), "{what}: {body}");
        body
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.kubectl.kill();
        let _ = self.kubectl.wait();
    }
}
