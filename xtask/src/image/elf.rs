//! What an image must know about a program.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// The segment that names the dynamic linker.
const PT_INTERP: u32 = 3;

pub struct Executable {
    pub bytes: Vec<u8>,
    /// The processor, by Go's name for it.
    pub architecture: &'static str,
    pub is_static: bool,
}

impl Executable {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        Self::parse(bytes)
            .with_context(|| format!("{path:?} is no Linux program for amd64 or arm64"))
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        // 64 bits, little-endian.
        bytes.strip_prefix(b"\x7fELF\x02\x01")?;
        let short = |at| field(&bytes, at).map(u16::from_le_bytes);
        let architecture = match short(18)? {
            62 => "amd64",
            183 => "arm64",
            _ => return None,
        };
        let first = usize::try_from(u64::from_le_bytes(field(&bytes, 32)?)).ok()?;
        let (size, count) = (usize::from(short(54)?), usize::from(short(56)?));
        let segments = bytes.get(first..)?;
        let kinds = (0..count).map(|index| field(segments, index * size).map(u32::from_le_bytes));
        let is_static = !kinds.collect::<Option<Vec<_>>>()?.contains(&PT_INTERP);
        Some(Self {
            bytes,
            architecture,
            is_static,
        })
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arm_program(segment: u8) -> Vec<u8> {
        let mut bytes = vec![0; 64 + 2 * 56];
        bytes[..6].copy_from_slice(b"\x7fELF\x02\x01");
        for (at, value) in [(18, 183), (32, 64), (54, 56), (56, 2), (120, segment)] {
            bytes[at] = value;
        }
        bytes
    }

    #[test]
    fn the_header_gives_the_processor_and_the_linking() {
        let program = Executable::parse(arm_program(1)).unwrap();
        assert_eq!((program.architecture, program.is_static), ("arm64", true));
        assert!(!Executable::parse(arm_program(3)).unwrap().is_static);
    }

    #[test]
    fn other_files_are_refused() {
        assert!(Executable::parse(b"#!/bin/sh\n".to_vec()).is_none());
        assert!(Executable::parse(arm_program(1)[..100].to_vec()).is_none());
    }
}
