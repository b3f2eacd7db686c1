//! An initramfs: a cpio archive in the "newc" format.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

const FOLDER: usize = 0o040_755;
const FILE: usize = 0o100_755;

pub struct Archive {
    output: BufWriter<File>,
    paths: HashSet<String>,
}

impl Archive {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).with_context(|| format!("cannot create {path:?}"))?;
        let mut archive = Self {
            output: BufWriter::new(file),
            paths: HashSet::new(),
        };
        for folder in ["dev", "proc", "run", "sys", "tmp"] {
            archive.entry(folder, FOLDER, &[])?;
        }
        Ok(archive)
    }

    /// Adds a file after the folders that lead to it, which the kernel does not make by itself.
    pub fn add(&mut self, path: &str, content: &[u8]) -> Result<()> {
        for (slash, _) in path.match_indices('/') {
            self.entry(&path[..slash], FOLDER, &[])?;
        }
        self.entry(path, FILE, content)
    }

    /// Adds a program to `/bin`, and its libraries where they are on this machine.
    pub fn add_program(&mut self, name: &str, program: &Path) -> Result<()> {
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {path:?}"));
        self.add(&format!("bin/{name}"), &read(program)?)?;
        // It fails for a static program, and then lists nothing.
        let listing = Command::new("ldd").arg(program).output();
        let listing = listing.context("cannot start `ldd`")?.stdout;
        for library in libraries(&String::from_utf8_lossy(&listing)) {
            self.add(&library, &read(&Path::new("/").join(&library))?)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.entry("TRAILER!!!", 0, &[])?;
        Ok(self.output.flush()?)
    }

    fn entry(&mut self, path: &str, mode: usize, content: &[u8]) -> Result<()> {
        if !self.paths.insert(path.to_owned()) {
            return Ok(());
        }
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let (inode, size, name) = (self.paths.len(), content.len(), path.len() + 1);
        let fields = [inode, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name, 0];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{fields}{path}\0").as_bytes(), content] {
            self.output.write_all(part)?;
            let padding = part.len().next_multiple_of(4) - part.len();
            self.output.write_all(&[0; 3][..padding])?;
        }
        Ok(())
    }
}

/// The paths in the output of `ldd`, without their first slash.
fn libraries(listing: &str) -> impl Iterator<Item = String> {
    listing.lines().filter_map(|line| {
        let (_, rest) = line.split_once('/')?;
        Some(rest.rsplit_once(" (")?.0.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_and_the_libraries_are_found() {
        let listing = "\tlinux-vdso.so.1 (0x7f)\n\tlibc.so.6 => /a b/libc.so.6 (0x7f)\n\
                       \t/lib64/ld-linux-x86-64.so.2 (0x7f)\n";
        let expected = ["a b/libc.so.6", "lib64/ld-linux-x86-64.so.2"];
        assert_eq!(libraries(listing).collect::<Vec<_>>(), expected);
    }
}
