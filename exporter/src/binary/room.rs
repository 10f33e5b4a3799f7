//! The memory that reading one file may take.

use std::fmt;

use super::Elf;

/// For a file that somebody named on the command line.
pub(super) const AMPLE: usize = 1 << 30;

/// A part of a file would take more memory than it may.
#[derive(Debug)]
pub struct NoRoom(pub &'static str);

impl fmt::Display for NoRoom {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "its {} would not fit in limits.memory", self.0)
    }
}

impl std::error::Error for NoRoom {}

impl Elf {
    /// The same file, from which nothing is made that takes more than `room` bytes at its peak.
    pub fn within(&self, room: usize) -> Self {
        Self { room, ..self.clone() }
    }

    /// Fails unless `bytes` fit.
    pub fn require_room(&self, bytes: u64, what: &'static str) -> Result<(), NoRoom> {
        if bytes <= self.room as u64 { Ok(()) } else { Err(NoRoom(what)) }
    }
}
