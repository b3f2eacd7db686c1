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
    let task = wait_for(&format!("a thread named {thread}"), || {
        let tasks = fs::read_dir(format!("/proc/{}/task", agent.id())).expect("the threads");
        let task = tasks.flatten().find(|task| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.trim() == thread)
        });
        task.ok_or("none")
    });
    let mut command = sandbox::command(&sandbox::program("strace"));
    command
        .args(options(calls, how))
        .arg("-p")
        .arg(task.file_name());
    let tracer = Process::spawn("strace", &agent.node.netns, &mut command);
    tracer.wait_for_line(&["attached"]);
    tracer
}
