//! A parent process that removes what no namespace contains: cgroups, or kind's containers.

use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;

/// How a cluster's name starts. The supervisor's process id follows.
pub const PREFIX: &str = "sluice-suite-";

const NAME: &str = "SLUICE_CLUSTER_NAME";

/// Returns only in the child, with a name for the cluster. The parent calls `remove` when the
/// child has ended, also after Ctrl-C.
pub fn enter(remove: impl FnOnce(&str)) -> String {
    if let Ok(name) = env::var(NAME) {
        set_pdeathsig(Signal::SIGKILL).expect("tie this process to its parent");
        return name;
    }
    let name = format!("{PREFIX}{}", process::id());
    let mut child = Command::new(env::current_exe().expect("this program's path"))
        .args(env::args_os().skip(1))
        .env(NAME, &name)
        .stdin(Stdio::null())
        .process_group(0)
        .spawn()
        .expect("run this program again");
    let group = Pid::from_raw(child.id().cast_signed());
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    signals.thread_block().expect("block signals");
    thread::spawn(move || signals.wait().and_then(|_| killpg(group, Signal::SIGKILL)));
    let status = child.wait().expect("wait for the run");
    // Any kubectl that it left running.
    let _ = killpg(group, Signal::SIGKILL);
    remove(&name);
    process::exit(status.code().unwrap_or(130))
}
