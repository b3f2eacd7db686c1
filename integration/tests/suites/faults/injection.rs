//! Makes the agent's system calls fail, with `strace`, where no kernel at hand would.

use std::fs;

use sluice_integration::{Launch, Process, Proxy, sandbox, wait_for};

/// `how` is in the syntax of `strace --inject`, such as `error=EIO:when=1`.
fn options(calls: &str, how: &str) -> [String; 3] {
    [
        format!("--trace={calls}"),
        format!("--inject={calls}:{how}"),
        "--output=/dev/null".to_owned(),
    ]
}

/// Affects the main thread from its start.
pub fn launch(launch: Launch, calls: &str, how: &str) -> Launch {
    let options = options(calls, how);
    // As a daemon, strace leaves the agent to be the test's own child.
    let mut wrapper = vec!["strace", "--daemonize"];
    wrapper.extend(options.iter().map(String::as_str));
    launch.under(&wrapper)
}

/// Affects one thread of a running agent, until the result is dropped.
pub fn attach(agent: &Proxy, thread: &str, calls: &str, how: &str) -> Process {
    attach_with(agent, thread, &options(calls, how))
}

/// The same, but only for calls on the socket that commits.
pub fn attach_to_writer(agent: &Proxy, thread: &str, calls: &str, how: &str) -> Process {
    // The first netfilter socket of a process has the process's id for its port.
    let (netfilter, port) = ("12", agent.id().to_string());
    let sockets = fs::read_to_string(format!("/proc/{port}/net/netlink")).expect("the sockets");
    let inode = sockets.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields[1..3] == [netfilter, &port]).then(|| fields[9])
    });
    let mut options = Vec::from(options(calls, how));
    options.push(format!(
        "--trace-path=socket:[{}]",
        inode.expect("a socket")
    ));
    attach_with(agent, thread, &options)
}

pub fn attach_with(agent: &Proxy, thread: &str, options: &[String]) -> Process {
    let task = wait_for(&format!("a thread named {thread}"), || {
        let tasks = fs::read_dir(format!("/proc/{}/task", agent.id())).expect("the threads");
        let task = tasks.flatten().find(|task| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.trim() == thread)
        });
        task.ok_or("none")
    });
    let mut command = sandbox::command(&sandbox::program("strace"));
    command.args(options).arg("-p").arg(task.file_name());
    let tracer = Process::spawn("strace", &agent.node.netns, &mut command);
    tracer.wait_for_line(&["attached"]);
    tracer
}
