//! Reads a file or a pipe that may never end, within the same limits as a kubeconfig.

use std::io;
use std::path::Path;

use sluice_client::Caller;

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    Caller::Agent.file_limits().read_file(path)
}
