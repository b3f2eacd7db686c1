//! The lines that wait for stderr. Adding one never waits for the reader.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::warn;

/// Past it the oldest lines go, because the last ones say why a process has ended.
const MOST_BYTES: usize = 1 << 20;
/// An output that takes this long for one line has stalled.
const STALL: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub struct Backlog {
    state: Mutex<State>,
    grown: Condvar,
    emptied: Condvar,
}

struct State {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped: u64,
    /// When the writer took the line that it is busy with.
    writing_since: Option<Instant>,
}

impl Backlog {
    pub const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                lines: VecDeque::new(),
                bytes: 0,
                dropped: 0,
                writing_since: None,
            }),
            grown: Condvar::new(),
            emptied: Condvar::new(),
        }
    }

    pub fn push(&self, line: Vec<u8>) {
        let mut state = self.lock();
        if line.len() > MOST_BYTES {
            state.dropped += 1;
            return;
        }
        while state.bytes + line.len() > MOST_BYTES && state.pop().is_some() {
            state.dropped += 1;
        }
        state.bytes += line.len();
        state.lines.push_back(line);
        drop(state);
        self.grown.notify_one();
    }

    pub fn dropped(&self) -> u64 {
        self.lock().dropped
    }

    /// The work of the one thread that may wait for the reader.
    pub fn write_to(&self, mut output: impl Write) -> ! {
        let mut told = 0;
        loop {
            let line = self.next_line();
            let outcome = write_line(&mut output, &line);
            let mut state = self.lock();
            if outcome.is_err() {
                state.dropped += 1;
            } else if state.lines.is_empty() && state.dropped > told {
                let untold = state.dropped - told;
                told = state.dropped;
                drop(state);
                warn!("dropped {untold} log lines, which stderr did not take in time");
            }
        }
    }

    fn next_line(&self) -> Vec<u8> {
        let mut state = self.lock();
        state.writing_since = None;
        loop {
            if let Some(line) = state.pop() {
                state.writing_since = Some(Instant::now());
                return line;
            }
            state.lines.shrink_to(16);
            self.emptied.notify_all();
            state = self
                .grown
                .wait(state)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Gives up on an output that has stalled, and after a while on one that is slow.
    pub fn wait_until_written(&self) {
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut state = self.lock();
        while !state.lines.is_empty() || state.writing_since.is_some() {
            let now = Instant::now();
            let stalled = state.writing_since.unwrap_or(now) + STALL;
            let patience = deadline.min(stalled).saturating_duration_since(now);
            if patience.is_zero() {
                return;
            }
            let woken = self.emptied.wait_timeout(state, patience);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// A panic is logged too, so a poisoned lock must not cause another.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each write is one line.
impl Write for &Backlog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl State {
    fn pop(&mut self) -> Option<Vec<u8>> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.len();
        Some(line)
    }
}

/// Waits for room even if whoever shares the output has made it non-blocking.
fn write_line(output: &mut impl Write, mut line: &[u8]) -> io::Result<()> {
    const RETRY: Duration = Duration::from_millis(20);
    while !line.is_empty() {
        match output.write(line) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => line = &line[written..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(RETRY),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, PipeReader};

    use super::*;

    fn piped() -> (&'static Backlog, PipeReader) {
        let backlog: &Backlog = Box::leak(Box::new(Backlog::new()));
        let (reader, writer) = io::pipe().unwrap();
        std::thread::spawn(move || backlog.write_to(writer));
        (backlog, reader)
    }

    #[test]
    fn a_reader_that_stalls_gets_the_newest_lines_and_the_rest_are_counted() {
        const LINES: u64 = 5000;
        let (backlog, reader) = piped();
        for number in 1..=LINES {
            backlog.push(format!("{number:999}\n").into_bytes());
        }
        assert!(backlog.lock().bytes <= MOST_BYTES);
        // Nobody reads, and it returns all the same.
        backlog.wait_until_written();

        let lines = BufReader::new(reader).lines();
        let numbers = lines.map(|line| line.unwrap().trim().parse::<u64>().unwrap());
        let earlier: Vec<_> = numbers.take_while(|&number| number != LINES).collect();
        assert!(earlier.is_sorted());
        assert!(backlog.dropped() > 0);
        assert_eq!(earlier.len() as u64 + 1 + backlog.dropped(), LINES);
    }

    #[test]
    fn lines_for_a_closed_output_are_counted() {
        let (backlog, reader) = piped();
        drop(reader);
        backlog.push(b"one\n".to_vec());
        backlog.push(b"two\n".to_vec());
        backlog.wait_until_written();
        assert_eq!(backlog.dropped(), 2);
    }
}
