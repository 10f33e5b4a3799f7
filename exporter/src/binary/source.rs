use std::sync::Arc;

use anyhow::{Result, ensure};

use super::pages::Paged;
use crate::files::{About, Opened};

/// The longest name that is read.
const MAX_NAME_BYTES: u64 = 4096;
const PIECE_BYTES: u64 = 64 << 10;
/// The longest table that is read through. A sparse file can claim any length.
const MAX_TABLE_BYTES: u64 = 256 << 20;

/// What tells one file's content from another's. A file that is rewritten gets a new identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    modified: (i64, u32),
}

impl From<&About> for FileId {
    fn from(&About { device, inode, size, modified, .. }: &About) -> Self {
        Self { device, inode, size, modified }
    }
}

/// The bytes of a binary. Clones share them.
#[derive(Clone, Debug)]
pub enum Source {
    File(Arc<Opened>),
    Memory(Arc<Vec<u8>>),
    Paged(Arc<Paged>),
}

impl Source {
    /// An open file.
    pub fn file(file: Opened) -> Self {
        Self::File(Arc::new(file))
    }

    /// The identity of a file when it was opened.
    pub fn id(&self) -> Option<FileId> {
        if let Self::File(file) = self { Some(FileId::from(&file.about)) } else { None }
    }

    /// The size when it was opened.
    pub fn size(&self) -> u64 {
        match self {
            Self::File(file) => file.about.size,
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Paged(paged) => paged.size,
        }
    }

    /// Whether a read has failed only because the file was not open. What came of it is then not the last word.
    pub fn has_missed(&self) -> bool {
        matches!(self, Self::Paged(paged) if paged.has_missed())
    }

    /// Exactly `length` bytes.
    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        ensure!(offset.checked_add(length).is_some_and(|end| end <= self.size()), "the file is cut short");
        match self {
            Self::File(file) => {
                let bytes = file.read_at(offset, length as usize)?;
                ensure!(bytes.len() as u64 == length, "the file is cut short");
                Ok(bytes)
            }
            Self::Memory(bytes) => Ok(bytes[offset as usize..][..length as usize].to_vec()),
            Self::Paged(paged) => paged.read(offset, length),
        }
    }

    /// `length` bytes, or fewer at the end of the file.
    pub fn read_up_to(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        self.read(offset, length.min(self.size().saturating_sub(offset)))
    }

    /// A range in pieces that are each a multiple of `unit`, so that little is in memory at once.
    pub fn pieces(&self, offset: u64, length: u64, unit: u64) -> impl Iterator<Item = Result<Vec<u8>>> {
        let piece = PIECE_BYTES / unit * unit;
        let starts = (0..length).step_by(piece as usize);
        starts.map(move |start| self.read(offset.saturating_add(start), piece.min(length - start)))
    }

    /// The pieces of a table, unless it is too long to be true.
    pub fn table(
        &self,
        offset: u64,
        length: u64,
        unit: u64,
    ) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
        ensure!(length <= MAX_TABLE_BYTES, "a table is longer than {} MiB", MAX_TABLE_BYTES >> 20);
        Ok(self.pieces(offset, length, unit))
    }

    /// Reads a table of strings in as few parts as fit in `room`, and no more than 64.
    pub(super) fn name_table(
        &self,
        offset: u64,
        length: u64,
        room: usize,
        mut visit: impl FnMut(&Names) -> Result<()>,
    ) -> Result<()> {
        let part = (room as u64).max(PIECE_BYTES);
        ensure!(length <= MAX_TABLE_BYTES && length / part < 64, super::NoRoom("names"));
        (0..length).step_by(part as usize).try_for_each(|start| {
            let bytes =
                self.read(offset.saturating_add(start), (part + MAX_NAME_BYTES).min(length - start))?;
            visit(&Names { starts: start..start + part, bytes })
        })
    }

    /// The NUL-terminated string at `offset`, without the NUL.
    pub fn read_name(&self, offset: u64) -> Result<Vec<u8>> {
        let mut name = self.read_up_to(offset, 256)?;
        if !name.contains(&0) {
            name = self.read_up_to(offset, MAX_NAME_BYTES)?;
        }
        name.truncate(until_nul(&name).len());
        Ok(name)
    }
}

/// A part of a table of strings.
pub(super) struct Names {
    starts: std::ops::Range<u64>,
    bytes: Vec<u8>,
}

impl Names {
    /// The name at an offset of the table, if it starts in this part.
    pub fn at(&self, offset: u64) -> Option<&[u8]> {
        self.starts.contains(&offset).then(|| name_in(&self.bytes, (offset - self.starts.start) as usize))
    }
}

/// The name that starts at `offset`, or as much of it as is read.
pub(super) fn name_in(bytes: &[u8], offset: usize) -> &[u8] {
    let rest = bytes.get(offset..).unwrap_or_default();
    until_nul(&rest[..rest.len().min(MAX_NAME_BYTES as usize)])
}

/// The bytes before the first NUL.
pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A little-endian number of `N` bytes at `offset`.
pub(super) fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let mut word = [0; 8];
    word[..N].copy_from_slice(bytes.get(offset..offset.checked_add(N)?)?);
    Some(u64::from_le_bytes(word))
}
