//! A kubelet and containerd that believe they have a machine to themselves.

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, exit};
use std::{env, fs, io};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::cgroups;
use super::sysctls::KUBELET_SYSCTLS;
use crate::bed::Node;
use crate::cluster::programs::run;
use crate::cluster::settings::IMAGE;
use crate::network::{Family, plan};
use crate::process::Process;
use crate::sandbox;
use crate::wait::patiently;

/// The first argument of a process that is to become a node.
const AS_NODE: &str = "--as-node";

/// Where distributions put the CNI plugins.
const PLUGINS: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];

const SOCKET: &str = "containerd.sock";

pub struct Machine {
    pub node: Node,
    process: Process,
    directory: TempDir,
}

impl Machine {
    pub fn start(node: Node, cluster: &str, kubeconfig: &Path) -> Self {
        let directory = sandbox::directory();
        let here = directory.path();
        for (name, content) in [
            ("containerd.toml", containerd_config(here)),
            ("kubelet.yaml", kubelet_config(here).to_string()),
            ("pods.conflist", network_config(&node).to_string()),
            ("resolv.txt", format!("nameserver {}\n", plan::GATEWAY.v4)),
        ] {
            fs::write(here.join(name), content).expect("write a node's configuration");
        }
        let mut command = sandbox::command(&env::current_exe().expect("this program's path"));
        command
            .current_dir(here)
            .args([AS_NODE, cluster, &node.name, "--config=kubelet.yaml"])
            .arg(format!("--hostname-override={}", node.name))
            .arg(format!("--node-ip={}", node.ips.v4))
            .arg(format!("--kubeconfig={}", kubeconfig.display()));
        Self {
            process: Process::spawn(&node.name, &node.netns, &mut command),
            node,
            directory,
        }
    }

    pub fn import(&self, archives: &[PathBuf]) {
        let socket = self.directory.path().join(SOCKET);
        patiently("containerd to listen", || {
            self.process.assert_running();
            UnixStream::connect(&socket)
        });
        for archive in archives {
            self.ctr(&["images", "import", &archive.to_string_lossy()]);
        }
    }

    pub fn ctr(&self, words: &[&str]) {
        let mut ctr = sandbox::command(&sandbox::program("ctr"));
        ctr.arg("--address").arg(self.directory.path().join(SOCKET));
        run(ctr.arg("--namespace=k8s.io").args(words));
    }
}

fn containerd_config(here: &Path) -> String {
    let has_plugins = |folder: &&str| Path::new(folder).join("ptp").exists();
    let plugins = PLUGINS.into_iter().find(has_plugins);
    let plugins = plugins.expect("CNI plugins, which Debian calls containernetworking-plugins");
    let socket = here.join(SOCKET);
    format!(
        r#"version = 2
        # It would create a folder on the machine's disk.
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = {socket:?}
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        # A profile would be loaded for the whole machine.
        disable_apparmor = true
        # Root may lack CAP_SYS_RESOURCE in a container.
        restrict_oom_score_adj = true
        cni.bin_dir = "{plugins}"
        cni.conf_dir = {here:?}
        "#
    )
}

fn kubelet_config(here: &Path) -> Value {
    let score = fs::read_to_string("/proc/self/oom_score_adj").expect("read the OOM score");
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", here.join(SOCKET).display()),
        "resolvConf": here.join("resolv.txt"),
        "volumePluginDir": "/var/lib/volume-plugins",
        // Only the sandbox can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // The machine's resources are not the kubelet's to manage or to judge.
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": score.trim().parse::<i32>().expect("a number"),
        "makeIPTablesUtilChains": false,
    })
}

fn network_config(node: &Node) -> Value {
    let ipam = json!({
        "type": "host-local",
        "subnet": node.pod_cidr.cidr(Family::V4),
        "routes": [{"dst": "0.0.0.0/0"}],
    });
    json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]})
}

/// A node is the calling program, run again. Call this first thing in `main`.
pub fn run_node_if_asked() {
    let arguments: Vec<_> = env::args().collect();
    if let [_, first, cluster, node, flags @ ..] = &arguments[..]
        && first == AS_NODE
    {
        let Err(error) = become_node(cluster, node, flags);
        eprintln!("error: cannot set up {node}: {error}");
        exit(1);
    }
}

/// Clean-up pods mount it. On a machine without one, containerd would make it on the real disk.
fn add_folder_for_modules() -> io::Result<()> {
    if Path::new("/lib/modules").exists() {
        return Ok(());
    }
    fs::create_dir_all("/run/lib/modules")?;
    let lib = fs::canonicalize("/lib")?;
    let layers = format!("lowerdir=/run/lib:{}", lib.display());
    Ok(mount(
        Some("overlay"),
        &lib,
        Some("overlay"),
        MsFlags::empty(),
        Some(&*layers),
    )?)
}

fn become_node(cluster: &str, node: &str, kubelet_flags: &[String]) -> io::Result<Infallible> {
    let (none, plain) = (None::<&str>, MsFlags::empty());
    unshare(CloneFlags::CLONE_NEWNS)?;
    cgroups::confine(cluster, node)?;
    for folder in ["/run", "/var/lib", "/var/log"] {
        mount(Some("tmpfs"), folder, Some("tmpfs"), plain, none)?;
    }
    add_folder_for_modules()?;
    // The kubelet's writes go to copies.
    for name in KUBELET_SYSCTLS {
        let (real, copy) = (format!("/proc/sys/{name}"), name.replace('/', "."));
        fs::write(&copy, fs::read(&real)?)?;
        mount(Some(&*copy), &*real, none, MsFlags::MS_BIND, none)?;
    }
    // The sandbox's mounts are private, so this shares them with containers only.
    mount(none, "/", none, MsFlags::MS_SHARED | MsFlags::MS_REC, none)?;

    let mut containerd = Command::new(sandbox::program("containerd"));
    let mut containerd = containerd.arg("--config=containerd.toml").spawn()?;
    patiently("containerd to listen", || {
        assert!(
            matches!(containerd.try_wait(), Ok(None)),
            "containerd ended"
        );
        UnixStream::connect(SOCKET)
    });
    let mut kubelet = Command::new(sandbox::program("kubelet"));
    Err(kubelet.args(kubelet_flags).exec())
}
