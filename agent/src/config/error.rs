//! Why a configuration cannot be used.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the configuration file {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write the configuration to {path:?}")]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot use {path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    /// `setting` is the flag or the field, whichever the user wrote.
    #[error("{setting}: {problem}")]
    Setting { setting: String, problem: String },
}

/// A bad value, before it is known whether a flag or the file supplied it.
#[derive(Debug)]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}
