//! kubectl and other programs, aimed at a cluster with every permission.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use super::programs::run;
use crate::api::Api;
use crate::sandbox;

pub struct Kubectl {
    kubeconfig: PathBuf,
    home: PathBuf,
    proxy: Tunnel,
}

/// A local port that a running kubectl passes on, until this is dropped.
pub struct Tunnel {
    pub address: SocketAddr,
    kubectl: Child,
}

impl Kubectl {
    pub(super) fn connect(kubeconfig: PathBuf, home: &Path) -> Self {
        let mut kubectl = command(&sandbox::program("kubectl"), &kubeconfig, home);
        Self {
            proxy: Tunnel::open(kubectl.args(["proxy", "--port=0"])),
            kubeconfig,
            home: home.to_owned(),
        }
    }

    /// A client that goes through `kubectl proxy`, which takes any kubeconfig.
    pub(super) fn api(&self) -> Api {
        Api::over_http(None, self.proxy.address)
    }

    /// A command whose `KUBECONFIG` is this cluster's. `program` is a name on `PATH`, or a full path.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let program = sandbox::program(&program.as_ref().to_string_lossy());
        command(&program, &self.kubeconfig, &self.home)
    }

    /// Runs a kubectl that must succeed, and returns its standard output.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        run(self.command("kubectl").args(arguments))
    }

    pub fn port_forward(&self, namespace: &str, pod: &str, port: u16) -> Tunnel {
        let mut kubectl = self.command("kubectl");
        kubectl.args(["port-forward", "--address=127.0.0.1", "-n", namespace, pod]);
        Tunnel::open(kubectl.arg(format!(":{port}")))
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
        Self {
            address: address.unwrap_or_else(|| panic!("{command:?} gave no address: {line}")),
            kubectl,
        }
    }

    /// The body of an HTTP response, which must be a success.
    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        let body = Api::over_http(None, self.address).stream(path, "*/*");
        io::read_to_string(body).expect("a whole body")
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.kubectl.kill();
        let _ = self.kubectl.wait();
    }
}
