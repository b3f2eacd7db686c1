//! Child processes and their logs.

use std::fs::{self, File};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Stat, Status};
use tempfile::TempDir;

use crate::network::Netns;
use crate::sandbox;
use crate::wait::wait_for;

/// A running program. Dropping it kills it, and shows its log if a test is failing.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    ended: AtomicBool,
    directory: TempDir,
}

/// How a program ended, with all that it printed.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub output: String,
}

impl Process {
    pub fn spawn(name: &str, netns: &Netns, command: &mut Command) -> Self {
        let directory = sandbox::directory();
        let log = File::create(directory.path().join("log")).expect("create a log");
        command.stdout(log.try_clone().expect("share the log"));
        let child = netns.enter(|| command.stderr(log).spawn());
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            name: name.to_owned(),
            child: Mutex::new(child),
            ended: AtomicBool::new(false),
            directory,
        }
    }

    pub fn id(&self) -> u32 {
        self.child().id()
    }

    /// Its folder in `/proc`.
    #[track_caller]
    pub fn proc(&self) -> procfs::process::Process {
        procfs::process::Process::new(self.id().cast_signed()).expect("a running process")
    }

    /// A size in its status, such as `vmrss`.
    #[track_caller]
    pub fn memory_kib(&self, size: impl FnOnce(Status) -> Option<u64>) -> u64 {
        let status = self.proc().status().expect("read a status");
        size(status).expect("a process with memory")
    }

    /// The time that its threads have run.
    #[track_caller]
    pub fn processor_time(&self) -> Duration {
        let stat = self.proc().stat().expect("read statistics");
        Duration::from_secs(stat.utime + stat.stime).div_f64(procfs::ticks_per_second() as f64)
    }

    /// The statistics of each thread, but for any that ends meanwhile.
    #[track_caller]
    pub fn threads(&self) -> Vec<Stat> {
        let tasks = self.proc().tasks().expect("list the threads");
        tasks.filter_map(|task| task.ok()?.stat().ok()).collect()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        let log = fs::read(self.directory.path().join("log")).expect("read a log");
        String::from_utf8_lossy(&log).into_owned()
    }

    /// Waits for a line of the log that has all of `words`.
    #[track_caller]
    pub fn wait_for_line(&self, words: &[&str]) -> String {
        wait_for(&format!("{} to log {words:?}", self.name), || {
            let log = self.log();
            let mut lines = log.lines();
            let line = lines.find(|line| words.iter().all(|word| line.contains(word)));
            line.map(str::to_owned).ok_or("no such line")
        })
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child().try_wait().expect("poll a child")
    }

    #[track_caller]
    pub fn assert_running(&self) {
        if let Some(status) = self.exit_status() {
            panic!("{} ended with {status}", self.name);
        }
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.assert_running();
        kill(Pid::from_raw(self.id().cast_signed()), signal).expect("signal a child");
    }

    /// Waits for the program to end by itself.
    #[track_caller]
    pub fn wait(&self) -> Finished {
        self.ended.store(true, Ordering::Relaxed);
        let what = format!("{} to exit", self.name);
        Finished {
            status: wait_for(&what, || self.exit_status().ok_or("it running")),
            output: self.log(),
        }
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(&self) -> Finished {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// Sends SIGKILL and waits, unless the program has ended already.
    pub fn kill(&self) {
        self.ended.store(true, Ordering::Relaxed);
        let mut child = self.child();
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Whether the test ended it or waited for its end. Any other exit is a crash.
    pub fn was_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        const SHOWN: usize = 40;
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(SHOWN)..].join("\n");
            eprintln!("---- end of the log of {} ----\n{tail}\n", self.name);
        }
    }
}
