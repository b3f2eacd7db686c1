//! Keeps a whole run away from the machine.
//!
//! The program runs again as process 1 of private PID, mount and network
//! namespaces, with its files in memory. When process 1 ends, for whatever
//! reason, the kernel removes all the rest: no clean-up code has to run.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio, exit};
use std::sync::OnceLock;
use std::{env, fs, io, thread};

use nix::mount::{MsFlags, mount};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use tempfile::TempDir;

/// Tells the second run that it is inside, and for whom: `root` or `user`.
const INSIDE: &str = "SLUICE_SANDBOX";

/// Covered with a fresh tmpfs. Unlike `/tmp`, it is unlikely to hold the programs under test.
const SCRATCH: &str = "/dev/shm";

const USER_ADVICE: &str = "\
Run this as root, or let ordinary users create user namespaces:
    sudo sysctl user.max_user_namespaces=15000
    sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0    # Ubuntu
    sudo sysctl kernel.unprivileged_userns_clone=1                # older Debian
In a container, start it with --privileged.";

const ROOT_ADVICE: &str = "This needs CAP_SYS_ADMIN. In a container, start it with --privileged.";

/// This process's id as the machine knows it.
static OUTER_PID: OnceLock<String> = OnceLock::new();

/// Returns only inside the sandbox. Call it first thing in `main`.
pub fn enter() {
    let inside = env::var_os(INSIDE).is_some() && std::process::id() == 1;
    let result = if inside { furnish() } else { supervise() };
    if let Err(error) = result {
        eprintln!("error: cannot set up private namespaces: {error}");
        exit(1);
    }
}

fn supervise() -> io::Result<()> {
    set_pdeathsig(Signal::SIGKILL)?;
    let root = nix::unistd::geteuid().is_root();
    let trial = unshare(root).arg("true").output()?;
    if !trial.status.success() {
        let reason = String::from_utf8_lossy(&trial.stderr);
        let advice = if root { ROOT_ADVICE } else { USER_ADVICE };
        return Err(io::Error::other(format!("{reason}\n{advice}")));
    }
    let mut child = unshare(root)
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(INSIDE, if root { "root" } else { "user" })
        .stdin(Stdio::piped())
        // Ctrl-C is for this process alone, or the run would report its servers' deaths.
        .process_group(0)
        .spawn()?;
    let _lifeline = child.stdin.take();
    exit(child.wait()?.code().unwrap_or(1))
}

fn unshare(root: bool) -> Command {
    let mut command = Command::new(program("unshare"));
    if !root {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount", "--pid", "--kill-child", "--"]);
    command
}

fn furnish() -> io::Result<()> {
    // The pipe closes when the supervisor dies, even of SIGKILL.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        exit(130);
    });
    let pid = fs::read_link("/proc/self")?;
    OUTER_PID.get_or_init(|| pid.display().to_string());

    let none = None::<&str>;
    let plain = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), plain, none)?;
    mount(Some("tmpfs"), SCRATCH, Some("tmpfs"), plain, none)?;
    if !is_rootless() {
        // Proxies resize the conntrack hash table here, which belongs to the whole machine.
        let modules = "/sys/module";
        let read_only = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
        mount(Some(modules), modules, none, MsFlags::MS_BIND, none)?;
        mount(none, modules, none, read_only | plain, none)?;
    }
    Ok(())
}

/// Whether the sandbox has a user namespace, in which some privileges are missing.
pub fn is_rootless() -> bool {
    env::var_os(INSIDE).is_some_and(|user| user == "user")
}

/// This process's id outside the sandbox. Panics if [`enter`] was not called.
pub fn outer_pid() -> &'static str {
    OUTER_PID.get().expect("call sandbox::enter() first")
}

/// A new directory that only the sandbox can see.
pub fn directory() -> TempDir {
    outer_pid();
    tempfile::tempdir_in(SCRATCH).expect("create a scratch directory")
}

/// Finds a program on `PATH` or in the `sbin` directories, which users' `PATH`s often lack.
pub fn program(name: &str) -> PathBuf {
    env::split_paths(&search_path())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("`{name}` is not on PATH; `cargo xtask` provides it"))
}

fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// A command that inherits nothing that could lead it to the user's cluster or files.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", search_path())
        .env("HOME", SCRATCH)
        .env("XTABLES_LOCKFILE", format!("{SCRATCH}/xtables.lock"))
        .stdin(Stdio::null());
    command
}
