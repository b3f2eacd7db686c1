//! The process never lives on half dead: a thread that fails ends it, and the rules stay.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tracing::error;

use crate::observe::logging;

/// The status with which Rust's runtime reports a panic.
const PANICKED: i32 = 101;

/// Ends the process, once the log is written or has had its time.
pub fn exit(code: i32) -> ! {
    // Other threads run on meanwhile, and may fail because of the first.
    static FIRST: OnceLock<i32> = OnceLock::new();
    let code = *FIRST.get_or_init(|| code);
    logging::flush();
    std::process::exit(code)
}

/// Logs why the process cannot go on, and ends it.
pub fn fail(error: &anyhow::Error) -> ! {
    error!("{}", sluice_engine::problems::describe(&**error));
    exit(1)
}

pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        error!(
            "the thread {} {panic}",
            thread.name().unwrap_or("without a name")
        );
        exit(PANICKED);
    }));
}

/// Starts a thread whose failure is the process's.
pub fn spawn_vital(
    name: &str,
    work: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> io::Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned());
    let work = || {
        if let Err(error) = work() {
            fail(&error);
        }
    };
    thread.spawn(work).map(drop)
}

/// Each thread that needs one has a runtime of its own.
pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// Each health check port takes a descriptor for each address.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // The servers keep within whichever limit holds.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}

/// Starts afresh in the same process, which spares a pod the kubelet's back-off.
///
/// The caller has flushed the log. A wait here would lose any signal that came during it.
pub fn restart() -> io::Error {
    let mut arguments = std::env::args_os();
    match (std::env::current_exe(), arguments.next()) {
        (Ok(program), Some(name)) => Command::new(program).arg0(name).args(arguments).exec(),
        (Err(error), _) => error,
        (_, None) => io::ErrorKind::InvalidInput.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::logging::{LogFormat, Logging};

    /// Runs itself again as the process that panics.
    #[test]
    fn a_panic_on_any_thread_is_logged_and_ends_the_process() {
        const CHILD: &str = "SLUICE_TEST_PANIC";
        if std::env::var_os(CHILD).is_some() {
            logging::start().unwrap();
            logging::init(&Logging {
                format: LogFormat::Text,
                verbosity: 0,
            });
            exit_on_panic();
            drop(std::thread::spawn(|| panic!("on purpose")).join());
            exit(0);
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([
            "--exact",
            "process::tests::a_panic_on_any_thread_is_logged_and_ends_the_process",
        ]);
        let output = child.env(CHILD, "1").output().unwrap();
        assert_eq!(output.status.code(), Some(PANICKED));
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(log.contains("on purpose"), "{log}");
    }
}
