//! The images that the cluster suite runs beside the agent's, made of this machine's programs.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::archive::Image;
use super::elf::Executable;
use crate::process;

/// Packs programs into `/bin`, with their libraries. The first is the entry point.
pub fn pack(name: &str, first: &Path, others: &[&Path], output: &Path) -> Result<()> {
    let mut image = Image::new(&in_bin(first), Executable::read(first)?).uncompressed();
    for &path in [first].iter().chain(others) {
        let program = Executable::read(path)?;
        if !program.is_static {
            let listing = process::read(Command::new("ldd").arg(path))?;
            for library in libraries(&listing) {
                let content = fs::read(library);
                let content = content.with_context(|| format!("cannot read {library}"))?;
                image.add(&place_of(library), content);
            }
        }
        image.add(&in_bin(path), program.bytes);
    }
    image.write(&[name], output).map(drop)
}

fn in_bin(program: &Path) -> String {
    format!("/bin/{}", program.file_name().unwrap_or_default().display())
}

fn libraries(listing: &str) -> impl Iterator<Item = &str> {
    let words = listing.split_whitespace();
    words.filter(|word| word.starts_with('/'))
}

/// A library that was found relative to its program goes where the linker looks by default.
fn place_of(library: &str) -> String {
    match library.rsplit_once('/') {
        Some((folder, name)) if folder.contains("..") => format!("/lib/{name}"),
        _ => library.to_owned(),
    }
}
