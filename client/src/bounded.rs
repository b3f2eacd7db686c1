//! Reads a file or a pipe that may never end.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::process::ChildStdout;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub mebibytes: u32,
    /// Holds only on Unix. The agent, which needs it, runs nowhere else.
    pub time: Option<Duration>,
}

impl Limits {
    pub fn read_file(self, path: &Path) -> io::Result<Vec<u8>> {
        #[cfg(unix)]
        if let Some(time) = self.time {
            return self.read_to_end(timed::Reader::new(timed::open(path)?, time));
        }
        self.read_to_end(File::open(path)?)
    }

    pub(crate) fn read_output(self, output: ChildStdout) -> io::Result<Vec<u8>> {
        #[cfg(unix)]
        if let Some(time) = self.time {
            return self.read_to_end(timed::Reader::new(output, time));
        }
        self.read_to_end(output)
    }

    fn read_to_end(self, input: impl Read) -> io::Result<Vec<u8>> {
        let limit = u64::from(self.mebibytes) << 20;
        let mut content = Vec::new();
        input.take(limit + 1).read_to_end(&mut content)?;
        if content.len() as u64 > limit {
            let problem = format!("it is larger than the limit of {} MiB", self.mebibytes);
            return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
        }
        Ok(content)
    }
}

#[cfg(unix)]
mod timed {
    use std::fs::File;
    use std::io::{self, ErrorKind, Read};
    use std::os::fd::AsFd;
    use std::path::Path;
    use std::time::{Duration, Instant};

    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::fs::{Mode, OFlags};

    pub fn open(path: &Path) -> io::Result<File> {
        // Without NONBLOCK, opening a FIFO waits for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
    }

    /// Fails where it would have to wait past its limit.
    pub struct Reader<T> {
        input: T,
        started: Instant,
        limit: Duration,
    }

    impl<T> Reader<T> {
        pub fn new(input: T, limit: Duration) -> Self {
            Self {
                input,
                started: Instant::now(),
                limit,
            }
        }
    }

    impl<T: Read + AsFd> Read for Reader<T> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            loop {
                let left = self.limit.saturating_sub(self.started.elapsed());
                let left = Timespec::try_from(left).map_err(io::Error::other)?;
                if poll(&mut [PollFd::new(&self.input, PollFlags::IN)], Some(&left))? == 0 {
                    let problem = format!("it did not end within the limit of {:?}", self.limit);
                    return Err(io::Error::new(ErrorKind::TimedOut, problem));
                }
                match self.input.read(buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    outcome => return outcome,
                }
            }
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::Caller;

    #[test]
    fn the_size_limit_is_exact() {
        for (caller, size) in [(Caller::Agent, 1 << 20), (Caller::Kubectl, 16 << 20)] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(size).unwrap();
            assert!(caller.file_limits().read_file(file.path()).is_ok());
            file.as_file().set_len(size + 1).unwrap();
            let error = caller.file_limits().read_file(file.path()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::FileTooLarge);
        }
    }

    #[test]
    fn a_pipe_counts_only_if_it_ends_in_time() {
        let (reader, mut writer) = io::pipe().unwrap();
        let read = || io::read_to_string(timed::Reader::new(&reader, Duration::from_millis(10)));
        writer.write_all(b"first").unwrap();
        assert_eq!(read().unwrap_err().kind(), ErrorKind::TimedOut);

        writer.write_all(b"second").unwrap();
        drop(writer);
        // A child that another test is starting may hold the writer for a moment.
        let patient = timed::Reader::new(&reader, Duration::from_secs(20));
        assert_eq!(io::read_to_string(patient).unwrap(), "second");
    }
}
