//! Waiting on conditions.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Generous, because only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(20);

/// Calls `attempt` until it succeeds. Past the deadline, panics with its last error.
#[track_caller]
pub fn wait_for<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    wait_within(DEADLINE, what, attempt)
}

/// The same for something that is slow even when all is well.
#[track_caller]
pub fn wait_within<T, E: Debug>(
    deadline: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > deadline => {
                panic!("waited {deadline:?} for {what}; last saw {error:?}")
            }
            // Quick to notice a quick change, and cheap during a slow one.
            Err(_) => sleep(Duration::from_millis(1) + start.elapsed().min(DEADLINE / 10) / 10),
        }
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_eq(what, true, &mut condition);
}

/// Waits until `observe` returns `expected`.
#[track_caller]
pub fn eventually_eq<T: PartialEq + Debug>(
    what: &str,
    expected: T,
    mut observe: impl FnMut() -> T,
) {
    wait_for(&format!("{what} to be {expected:?}"), || match observe() {
        seen if seen == expected => Ok(()),
        seen => Err(seen),
    });
}

/// Waits for something that takes kubelets and controllers a while.
#[track_caller]
pub fn patiently<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    // Each attempt costs the API server a request, and the cluster needs the processor.
    let paced = || attempt().inspect_err(|_| sleep(Duration::from_millis(200)));
    wait_within(Duration::from_secs(180), what, paced)
}
