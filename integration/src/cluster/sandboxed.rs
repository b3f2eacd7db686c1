//! The provider that runs a cluster's own programs in the sandbox.

mod cgroups;
mod dns;
pub mod node;
mod sysctls;

use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use tempfile::TempDir;

use self::node::Machine;
use self::sysctls::{KUBELET_SYSCTLS, PROXY_SYSCTLS};
use super::kubectl::Kubectl;
use super::settings::ENDPOINTS_PER_SLICE;
use crate::bed::{ControlPlane, Node, User};
use crate::network::{Lan, plan};
use crate::process::Process;
use crate::sandbox;

pub struct Sandboxed {
    pub control: ControlPlane,
    pub nodes: Vec<Machine>,
    kubeconfig: PathBuf,
    directory: TempDir,
    controllers: Mutex<Option<Process>>,
    _scheduler: Process,
    _lan: Lan,
}

/// Returns what the supervisor does after a run.
pub fn cleanup() -> impl FnOnce(&str) {
    let paths = KUBELET_SYSCTLS.iter().chain(&PROXY_SYSCTLS);
    let read = |name| Some((name, fs::read_to_string(format!("/proc/sys/{name}")).ok()?));
    let before: Vec<_> = paths.filter_map(read).collect();
    move |cluster| {
        cgroups::remove(cluster);
        let after: Vec<_> = before.iter().filter_map(|(name, _)| read(name)).collect();
        assert_eq!(before, after, "the run changed the machine's settings");
    }
}

impl Sandboxed {
    pub fn start(name: &str, archives: &[PathBuf]) -> Self {
        let control = ControlPlane::start(&[
            "--allow-privileged",
            "--disable-admission-plugins=",
            "--endpoint-reconciler-type=lease",
            "--kubelet-preferred-address-types=InternalIP",
        ]);
        let lan = Lan::create();
        let netns = control.netns.clone();
        let control_host = lan.plug("control", netns, plan::API_SERVER, plan::GATEWAY);
        dns::serve(&lan.gateway);

        let kubeconfig = control.kubeconfig(User::Admin, ControlPlane::address());
        let [a, b] = [("a", 1), ("b", 2)].map(|(letter, n)| Node::create(&lan, letter, n));
        for (host, node) in [
            (&*a, &b),
            (&*b, &a),
            (&control_host, &a),
            (&control_host, &b),
        ] {
            host.route(node.pod_cidr, node.ips);
        }
        let nodes = [a, b].map(|node| Machine::start(node, name, &kubeconfig));
        let cluster = Self {
            _scheduler: component(&control, "kube-scheduler", &[]),
            nodes: nodes.into(),
            controllers: Mutex::new(None),
            directory: sandbox::directory(),
            control,
            kubeconfig,
            _lan: lan,
        };
        cluster.start_controllers();
        for node in &cluster.nodes {
            node.import(archives);
        }
        cluster
    }

    pub fn kubectl(&self) -> Kubectl {
        Kubectl::connect(self.kubeconfig.clone(), self.directory.path())
    }

    pub fn api_server() -> String {
        format!("https://{}:{}", ControlPlane::NAME, ControlPlane::PORT)
    }

    pub fn machine(&self, name: &str) -> &Machine {
        let machine = self.nodes.iter().find(|machine| machine.node.name == name);
        machine.expect("a known node")
    }

    pub fn start_controllers(&self) {
        let flags = [
            format!("--root-ca-file={}", self.control.certificate().display()),
            format!("--max-endpoints-per-slice={ENDPOINTS_PER_SLICE}"),
            // It would create the default on the machine's disk.
            format!(
                "--flex-volume-plugin-dir={}",
                self.directory.path().display()
            ),
        ];
        let process = component(&self.control, "kube-controller-manager", &flags);
        *self.controllers.lock().expect("a sound lock") = Some(process);
    }

    pub fn stop_controllers(&self) {
        self.controllers.lock().expect("a sound lock").take();
    }
}

fn component(control: &ControlPlane, program: &str, flags: &[String]) -> Process {
    let mut command = sandbox::command(&sandbox::program(program));
    command
        .args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"])
        .arg(control.kubeconfig(User::Admin, ControlPlane::address()));
    Process::spawn(program, &control.netns, command.args(flags))
}
