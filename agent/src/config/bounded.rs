//! Reads a file or a pipe that may never end.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// 1 MiB, which is also the most that a ConfigMap or a Secret holds.
const SIZE_LIMIT: usize = 1 << 20;

/// Leaves time for the program behind a pipe, as in `--config=<(command)`.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    // Without NONBLOCK, opening a FIFO waits for a writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    read_to_end(file, TIME_LIMIT)
}

pub fn read_to_end(mut input: impl Read + AsFd, time_limit: Duration) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + time_limit;
    let mut content = Vec::new();
    let mut buffer = [0; 8192];
    while is_readable_by(&input, deadline)? {
        match input.read(&mut buffer) {
            Ok(0) => return Ok(content),
            Ok(length) => content.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        if content.len() > SIZE_LIMIT {
            let problem = "it is larger than the limit of 1 MiB";
            return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
        }
    }
    let problem = format!("it did not end within the limit of {time_limit:?}");
    Err(io::Error::new(ErrorKind::TimedOut, problem))
}

fn is_readable_by(input: &impl AsFd, deadline: Instant) -> io::Result<bool> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(input, PollFlags::IN)], Some(&left)) {
            Err(Errno::INTR) => {}
            outcome => return Ok(outcome? > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_size_limit_is_exact() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(SIZE_LIMIT as u64).unwrap();
        assert!(read_file(file.path()).is_ok());
        file.as_file().set_len(SIZE_LIMIT as u64 + 1).unwrap();
        let error = read_file(file.path()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::FileTooLarge);
    }

    #[test]
    fn a_pipe_counts_only_if_it_ends_in_time() {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"first").unwrap();
        let error = read_to_end(&reader, Duration::from_millis(10)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);

        writer.write_all(b"second").unwrap();
        drop(writer);
        assert_eq!(read_to_end(&reader, TIME_LIMIT).unwrap(), b"second");
    }
}
