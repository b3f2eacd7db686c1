//! The real `ufw` and `firewalld`, run from their unpacked packages with settings of their own.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sluice_integration::network::Netns;
use sluice_integration::{Node, Process, eventually, sandbox, wait_for};
use tempfile::TempDir;

fn root() -> PathBuf {
    let folder = env::var_os("SLUICE_FIREWALLS");
    let advice = "SLUICE_FIREWALLS must hold ufw and firewalld; `cargo xtask test` sets it";
    folder.expect(advice).into()
}

/// Runs `program` where it finds what was unpacked beside it.
fn command(program: &Path) -> Command {
    let root = root();
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
    let mut command = sandbox::command(program);
    command
        .env("PYTHONPATH", root.join("usr/lib/python3/dist-packages"))
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("GI_TYPELIB_PATH", libraries.join("girepository-1.0"))
        .env("LD_LIBRARY_PATH", libraries);
    command
}

#[track_caller]
fn succeed(name: &str, netns: &Netns, command: &mut Command) {
    let finished = Process::spawn(name, netns, command).wait();
    assert!(finished.status.success(), "{command:?}: {finished:?}");
}

pub struct Ufw {
    netns: Netns,
    folder: TempDir,
}

impl Ufw {
    /// As Debian's package leaves it: disabled, with its default rules.
    pub fn install(node: &Node) -> Self {
        let folder = sandbox::directory();
        let (from, to) = (root(), folder.path());
        for path in ["etc/default", "etc/ufw/applications.d", "lib/ufw"] {
            fs::create_dir_all(to.join(path)).expect("create a folder");
        }
        for path in ["usr", "lib/ufw/ufw-init", "lib/ufw/ufw-init-functions"] {
            symlink(from.join(path), to.join(path)).expect("create a link");
        }
        let rules = fs::read_dir(from.join("usr/share/ufw/iptables")).expect("list ufw's rules");
        let rules = rules.map(|entry| entry.expect("list ufw's rules").path());
        for file in rules.chain([from.join("usr/share/ufw/ufw.conf")]) {
            let name = file.file_name().expect("a file");
            fs::copy(&file, to.join("etc/ufw").join(name)).expect("copy a file");
        }
        let defaults = fs::read_to_string(from.join("etc/default/ufw")).expect("read a file");
        // That path is the machine's.
        let defaults = defaults.replace("IPT_SYSCTL=/etc/ufw/sysctl.conf", "IPT_SYSCTL=");
        fs::write(to.join("etc/default/ufw"), defaults).expect("write a file");
        Self {
            netns: node.netns.clone(),
            folder,
        }
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) {
        let folder = self.folder.path().display();
        let mut ufw = command(&root().join("usr/sbin/ufw"));
        ufw.args([format!("--rootdir={folder}"), format!("--datadir={folder}")]);
        succeed("ufw", &self.netns, ufw.args(arguments.split(' ')));
    }

    /// What its service does when the machine starts.
    #[track_caller]
    pub fn boot(&self) {
        let folder = self.folder.path();
        let mut init = command(&folder.join("lib/ufw/ufw-init"));
        init.arg("--rootdir").arg(folder);
        init.arg("--datadir").arg(folder);
        succeed("ufw-init", &self.netns, init.arg("start"));
    }
}

pub struct Firewalld {
    _daemon: Process,
    _bus: Process,
    netns: Netns,
    folder: TempDir,
}

impl Firewalld {
    /// Starts it with its default zone, and waits until that is in force.
    pub fn start(node: &Node, back_end: &str) -> Self {
        let folder = sandbox::directory();
        let path = folder.path();
        let settings = format!("FirewallBackend={back_end}\n");
        fs::write(path.join("firewalld.conf"), settings).expect("write a file");
        let mut bus = sandbox::command(&sandbox::program("dbus-daemon"));
        let address = bus_address(path);
        let policy = r#"<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>"#;
        let config = format!(
            r#"<busconfig><listen>{address}</listen><policy context="default">{policy}</policy></busconfig>"#
        );
        fs::write(path.join("bus.conf"), config).expect("write a file");
        bus.arg("--config-file").arg(path.join("bus.conf"));
        let bus = Process::spawn("dbus-daemon", &node.netns, bus.arg("--nofork"));
        eventually("the bus", || path.join("bus").exists());

        // It keeps files in /run, which is the machine's.
        let script = r#"mount -t tmpfs tmpfs /run && exec "$@""#;
        let mut daemon = command(&sandbox::program("unshare"));
        daemon
            .env("DBUS_SYSTEM_BUS_ADDRESS", address)
            .args(["--mount", "sh", "-c", script, "sh"])
            .arg(root().join("usr/sbin/firewalld"))
            .args(["--nofork", "--nopid", "--log-target=console"])
            .arg("--default-config")
            .arg(root().join("usr/lib/firewalld"))
            .arg("--system-config")
            .arg(path);
        let daemon = Process::spawn("firewalld", &node.netns, &mut daemon);
        wait_for("firewalld to run", || {
            daemon.assert_running();
            let state = Process::spawn("firewall-cmd", &node.netns, client(path).arg("--state"));
            let state = state.wait();
            state.status.success().then_some(()).ok_or(state)
        });
        Self {
            _daemon: daemon,
            _bus: bus,
            netns: node.netns.clone(),
            folder,
        }
    }

    #[track_caller]
    pub fn reload(&self) {
        let mut client = client(self.folder.path());
        succeed("firewall-cmd", &self.netns, client.arg("--reload"));
    }
}

fn client(folder: &Path) -> Command {
    let mut client = command(&root().join("usr/bin/firewall-cmd"));
    client.env("DBUS_SYSTEM_BUS_ADDRESS", bus_address(folder));
    client
}

fn bus_address(folder: &Path) -> String {
    format!("unix:path={}/bus", folder.display())
}
