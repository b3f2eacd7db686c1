//! What an image must know about a program.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use object::LittleEndian;
use object::elf::{EM_AARCH64, EM_X86_64, FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};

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
        let header = FileHeader64::<LittleEndian>::parse(&*bytes).ok()?;
        let endian = header.endian().ok()?;
        let architecture = match header.e_machine(endian) {
            EM_X86_64 => "amd64",
            EM_AARCH64 => "arm64",
            _ => return None,
        };
        let segments = header.program_headers(endian, &*bytes).ok()?;
        // This segment names the dynamic linker.
        let is_static = !segments
            .iter()
            .any(|segment| segment.p_type(endian) == PT_INTERP);
        Some(Self {
            bytes,
            architecture,
            is_static,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arm_program(segment: u8) -> Vec<u8> {
        let mut bytes = vec![0; 64 + 2 * 56];
        bytes[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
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
