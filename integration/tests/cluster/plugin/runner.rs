//! Running the plugin.

use std::cell::RefCell;
use std::env;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Deserializer, Value};
use sluice_integration::cluster::{Cluster, patiently};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(200);

pub fn path() -> PathBuf {
    let path = env::var_os("KUBECTL_SLUICE");
    path.expect("KUBECTL_SLUICE must be the path of the plugin; `cargo xtask` sets it")
        .into()
}

/// Command lines are split at spaces.
pub struct Plugin<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
}

/// A run with `-o json`, which is killed if it is dropped.
pub struct Running {
    child: Child,
    values: Receiver<Value>,
    seen: RefCell<Vec<Value>>,
}

impl<'a> Plugin<'a> {
    pub fn new(cluster: &'a Cluster, namespace: &'a str) -> Self {
        Self { cluster, namespace }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.cluster.kubectl.command(path());
        // A busy machine must not look like a node that is down.
        command.args(["-n", self.namespace, "--request-timeout=1m"]);
        command.args(line.split_whitespace());
        command
    }

    /// Its exit code, and all that it printed, which has no control codes: this is no terminal.
    pub fn outcome(&self, line: &str) -> (Option<i32>, String) {
        let output = self.command(line).output().expect("run the plugin");
        let text = String::from_utf8([output.stdout, output.stderr].concat()).expect("UTF-8");
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n'),
            "{text:?}"
        );
        (output.status.code(), text)
    }

    #[track_caller]
    pub fn text(&self, line: &str, code: i32) -> String {
        let (seen, text) = self.outcome(line);
        assert_eq!(seen, Some(code), "{line}:\n{text}");
        text
    }

    #[track_caller]
    pub fn says(&self, line: &str, code: i32, words: &str) {
        let text = self.text(line, code);
        assert!(text.contains(words), "{line} should say {words:?}:\n{text}");
    }

    /// For a state that the cluster has yet to reach.
    #[track_caller]
    pub fn comes_to_say(&self, line: &str, code: i32, words: &[&str]) {
        patiently(&format!("{line} to say {words:?}"), || {
            let (seen, text) = self.outcome(line);
            let fits = seen == Some(code) && words.iter().all(|words| text.contains(words));
            fits.then_some(()).ok_or((seen, text))
        });
    }

    #[track_caller]
    pub fn json(&self, line: &str, code: i32) -> Value {
        serde_json::from_str(&self.text(&format!("{line} -o json"), code)).expect("JSON")
    }

    /// As under `| head`, once that has had enough.
    pub fn exit_code_without_reader(&self, line: &str) -> Option<i32> {
        let (reader, writer) = io::pipe().expect("a pipe");
        let mut child = self
            .command(line)
            .stdout(writer)
            .spawn()
            .expect("run the plugin");
        BufReader::new(reader)
            .read_line(&mut String::new())
            .expect("a line");
        patiently("the plugin to exit", || {
            child.try_wait().expect("a child").ok_or("it runs")
        })
        .code()
    }

    pub fn start(&self, line: &str) -> Running {
        let mut command = self.command(&format!("{line} -o json"));
        let mut child = command
            .stdout(Stdio::piped())
            .spawn()
            .expect("run the plugin");
        let output = BufReader::new(child.stdout.take().expect("a pipe"));
        let (sender, values) = mpsc::channel();
        thread::spawn(move || {
            let mut values = Deserializer::from_reader(output).into_iter();
            values.try_for_each(|value| sender.send(value.expect("JSON")))
        });
        let seen = RefCell::default();
        Running {
            child,
            values,
            seen,
        }
    }
}

impl Running {
    /// `None` at the end of the output.
    #[track_caller]
    fn read(&self) -> Option<Value> {
        let value = self.values.recv_timeout(PATIENCE);
        assert_ne!(
            value,
            Err(RecvTimeoutError::Timeout),
            "the plugin is silent"
        );
        self.seen.borrow_mut().extend(value.clone());
        value.ok()
    }

    /// Skips to the next line of a type.
    #[track_caller]
    pub fn next(&self, kind: &str) -> Value {
        self.wait_for(|value| value["type"] == kind)
    }

    #[track_caller]
    pub fn wait_for(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let deadline = Instant::now() + 2 * PATIENCE;
        loop {
            match self.read() {
                Some(value) if is_wanted(&value) => return value,
                Some(_) if Instant::now() < deadline => {}
                _ => panic!("the plugin has not printed what was expected"),
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("signal a child");
    }

    /// Waits for the exit, and returns the last thing printed.
    #[track_caller]
    pub fn finish(mut self, code: i32) -> Value {
        while self.read().is_some() {}
        assert_eq!(self.child.wait().expect("a child").code(), Some(code));
        self.seen.get_mut().pop().expect("some output")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        for value in self.seen.get_mut().iter().filter(|_| thread::panicking()) {
            eprintln!("the plugin printed {:.2000}", value.to_string());
        }
    }
}
