//! The text of a large answer.

use std::io::{self, Write};

use memmap2::{Advice, MmapMut};

pub const MOST_BYTES: usize = 16 << 20;

/// It has pages of its own, because the allocator would keep those that a burst of answers took.
/// Only the ones that are written to cost anything.
pub struct Text {
    pages: MmapMut,
    length: usize,
}

impl Text {
    pub fn new() -> io::Result<Self> {
        let pages = MmapMut::map_anon(MOST_BYTES)?;
        // A kernel without huge pages refuses the advice, and does not need it.
        let _ = pages.advise(Advice::NoHugePage);
        Ok(Self { pages, length: 0 })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.pages[..self.length]
    }
}

/// Fails only when it is full.
impl Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = (&mut self.pages[self.length..]).write(bytes)?;
        self.length += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
