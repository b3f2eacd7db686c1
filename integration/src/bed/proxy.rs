//! Sluice or kube-proxy, running on a node.

use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use json_patch::merge;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::control_plane::{ControlPlane, User};
use crate::metrics::Metrics;
use crate::network::{Host, Ips, Response, plan};
use crate::process::Process;
use crate::sandbox;
use crate::wait::{eventually_eq, wait_for};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Sluice,
    /// The last release of Sluice, which users upgrade from.
    Released,
    KubeProxy,
}

impl Program {
    /// Sluice, unless `SLUICE_TEST_PROXY=kube-proxy` asks whether the tests describe kube-proxy too.
    pub fn under_test() -> Self {
        match env::var("SLUICE_TEST_PROXY").as_deref() {
            Err(_) | Ok("sluice") => Self::Sluice,
            Ok("kube-proxy") => Self::KubeProxy,
            Ok(other) => panic!("SLUICE_TEST_PROXY is `{other}`, not `sluice` or `kube-proxy`"),
        }
    }

    pub fn path(self) -> PathBuf {
        match self {
            Self::Sluice => env::var_os("SLUICE")
                .expect("SLUICE must be the path of the agent; `cargo xtask` sets it")
                .into(),
            Self::Released => env::var_os("SLUICE_RELEASED")
                .expect("SLUICE_RELEASED must be the path of the released agent; `cargo xtask test` sets it")
                .into(),
            Self::KubeProxy => sandbox::program("kube-proxy"),
        }
    }
}

/// How to start a proxy. The default is nftables mode with the pods' CIDR and no rate limit.
#[derive(Clone, Debug)]
pub struct Launch {
    program: Program,
    config: Option<Value>,
    flags: Vec<String>,
    wrapper: Vec<String>,
    user: User,
    server: SocketAddr,
}

impl Default for Launch {
    fn default() -> Self {
        Self::of(Program::under_test())
    }
}

impl Launch {
    pub fn of(program: Program) -> Self {
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": "nftables",
            "clusterCIDR": plan::PODS.to_string(),
            "nftables": {"minSyncPeriod": "1ms"},
            // The size of the conntrack table cannot be set from inside a namespace.
            "conntrack": {"maxPerCore": 0},
        });
        Self {
            program,
            config: Some(config),
            flags: Vec::new(),
            wrapper: Vec::new(),
            user: User::Proxy,
            server: ControlPlane::address(),
        }
    }

    /// Merges a patch into the `KubeProxyConfiguration`.
    pub fn config(mut self, patch: Value) -> Self {
        merge(self.config.as_mut().expect("a launch with a file"), &patch);
        self
    }

    /// Passes `--kubeconfig` in place of `--config`, so that flags count.
    pub fn without_file(mut self) -> Self {
        self.config = None;
        self
    }

    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    /// Starts it through a command that ends by executing its arguments, such as `setpriv`.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrapper = wrapper.iter().map(|&word| word.to_owned()).collect();
        self
    }

    pub fn user(self, user: User) -> Self {
        Self { user, ..self }
    }

    /// Has it reach the API server at another address, such as a relay's.
    pub fn server(self, server: SocketAddr) -> Self {
        Self { server, ..self }
    }

    fn command(&self) -> Command {
        let Some((wrapper, arguments)) = self.wrapper.split_first() else {
            return sandbox::command(&self.program.path());
        };
        let mut command = sandbox::command(&sandbox::program(wrapper));
        command.args(arguments).arg(self.program.path());
        command
    }
}

/// `cargo xtask bench` sets it, so that the agent runs as it does in its image.
const TUNABLES: &str = "SLUICE_TUNABLES";

pub struct Proxy {
    process: Process,
    pub(super) program: Program,
    pub node: Host,
    /// Holds `config.json`, if the launch has a file.
    pub directory: TempDir,
}

impl Proxy {
    pub const METRICS_PORT: u16 = 10249;
    pub const HEALTH_PORT: u16 = 10256;

    /// Starts the program, and waits for nothing.
    pub fn spawn(control: &ControlPlane, node: &Host, launch: &Launch) -> Self {
        let directory = sandbox::directory();
        let kubeconfig = control.kubeconfig(launch.user, launch.server);
        let mut command = launch.command();
        if let (Program::Sluice, Some(tunables)) = (launch.program, env::var_os(TUNABLES)) {
            command.env("GLIBC_TUNABLES", tunables);
        }
        if let Some(mut config) = launch.config.clone() {
            merge(
                &mut config,
                &json!({"clientConnection": {"kubeconfig": kubeconfig}}),
            );
            let path = directory.path().join("config.json");
            fs::write(&path, config.to_string()).expect("write a configuration");
            command.arg("--config").arg(path);
        } else {
            command.arg("--kubeconfig").arg(kubeconfig);
        }
        command
            .args(["--hostname-override", &node.name])
            .args(&launch.flags);
        let name = format!("{:?} on {}", launch.program, node.name);
        Self {
            process: Process::spawn(&name, &node.netns, &mut command),
            program: launch.program,
            node: node.clone(),
            directory,
        }
    }

    /// Requests a path from a port on the node's loopback, as soon as that port is open.
    #[track_caller]
    pub fn get(&self, port: u16, path: &str) -> Response {
        wait_for(&format!("an answer to {path} on port {port}"), || {
            self.assert_running();
            self.node.get((Ips::LOOPBACK.v4, port).into(), path)
        })
    }

    /// Requests `/healthz` or `/livez`.
    #[track_caller]
    pub fn health(&self, path: &str) -> Response {
        self.get(Self::HEALTH_PORT, path)
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let response = self.get(Self::METRICS_PORT, "/metrics");
        assert_eq!(response.status, 200, "{response:?}");
        Metrics::parse(&response.body)
    }

    /// The sum of the series that match a selector such as `requests_total{code="200"}`.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        self.metrics().sum(selector)
    }

    /// Waits for [`Self::metric`] to have a value. Metrics follow the commit that they describe.
    #[track_caller]
    pub fn wait_for_metric(&self, selector: &str, expected: f64) {
        eventually_eq(selector, expected, || self.metric(selector));
    }
}

impl Deref for Proxy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
