//! Network namespaces, held by a descriptor and so never left behind.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sched::{CloneFlags, setns, unshare};

use crate::sandbox;

/// Some defaults are inherited from the machine, and others would make tests wait or lose packets.
const SETTINGS: [(&str, &str); 13] = [
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/all/route_localnet", "0"),
    ("ipv4/conf/default/route_localnet", "0"),
    ("ipv4/conf/all/send_redirects", "0"),
    ("ipv4/conf/default/send_redirects", "0"),
    ("ipv4/icmp_ratemask", "0"),
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/accept_redirects", "0"),
    ("ipv6/conf/default/router_solicitations", "0"),
    ("ipv6/icmp/ratemask", "\n"),
];

#[derive(Clone)]
pub struct Netns(Arc<File>);

/// Takes the thread back to the namespace that it came from, also in a panic.
struct WayBack(File);

impl Drop for WayBack {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("leave a network namespace");
    }
}

fn current() -> File {
    File::open("/proc/thread-self/ns/net").expect("open the thread's network namespace")
}

impl Netns {
    /// A namespace with nothing but its loopback interface.
    pub fn create() -> Self {
        sandbox::outer_pid();
        let netns = {
            let _back = WayBack(current());
            unshare(CloneFlags::CLONE_NEWNET).expect("create a network namespace");
            Self(Arc::new(current()))
        };
        for (name, value) in SETTINGS {
            netns.set_sysctl(name, value);
        }
        netns.ip("link set lo up");
        netns
    }

    /// Runs `work` in the namespace. Sockets, threads and processes that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _back = WayBack(current());
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("enter a network namespace");
        work()
    }

    /// Reads a setting by its path under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str) -> String {
        let value = self.enter(|| fs::read_to_string(format!("/proc/sys/net/{name}")));
        let value = value.unwrap_or_else(|error| panic!("cannot read net/{name}: {error}"));
        value.trim().to_owned()
    }

    pub fn set_sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("cannot set net/{name}: {error}"));
    }

    /// Runs a program that must succeed, and returns its standard output.
    #[track_caller]
    pub fn run(&self, program: &str, arguments: &[&str], input: &str) -> String {
        // A file, because a pipe could fill up before the program reads.
        let mut stdin = tempfile::tempfile_in(sandbox::directory()).expect("create a file");
        stdin.write_all(input.as_bytes()).expect("write a file");
        stdin.rewind().expect("rewind a file");
        let mut command = sandbox::command(&sandbox::program(program));
        let output = self.enter(|| command.args(arguments).stdin(stdin).output());
        let output = output.unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
        assert!(
            output.status.success(),
            "`{program} {}` failed: {}{input:.400}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stderr),
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs commands of `ip`, one to a line.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.run("ip", &["-batch", "-"], &format!("{commands}\n"))
    }

    /// Runs a script of `nft`, as one transaction. Other programs' tables are in `ruleset`.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        self.run("nft", &["--file", "-"], &format!("{script}\n"))
    }

    /// The address is fixed, because a bridge would otherwise change it as ports come and go.
    pub(crate) fn add_bridge(&self, name: &str) {
        self.ip(&format!(
            "link add {name} address 02:00:00:00:00:01 up type bridge mcast_snooping 0"
        ));
    }

    /// Joins this namespace to `peer` with a veth pair, whose end here is up.
    pub fn link(&self, name: &str, peer: &Self, peer_name: &str) {
        // When both ends have the same index, the kernel takes up to a second to see the carrier.
        static INDEX: AtomicU32 = AtomicU32::new(1000);
        let index = INDEX.fetch_add(10, Ordering::Relaxed);
        self.ip(&format!(
            "link add {name} index {index} up type veth peer name {peer_name} index {} netns {}",
            index + 5,
            peer.path("1"),
        ));
    }

    /// The command that runs its arguments in this namespace, from a shell outside the sandbox.
    pub fn nsenter(&self) -> String {
        let pid = sandbox::outer_pid();
        let user = match sandbox::is_rootless() {
            true => " --user --preserve-credentials",
            false => "",
        };
        let net = self.path(pid);
        format!("nsenter --target {pid}{user} --mount --net={net}")
    }

    fn path(&self, pid: &str) -> String {
        format!("/proc/{pid}/fd/{}", self.0.as_raw_fd())
    }
}
