use std::{
    fs::{File, Metadata},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

/// The longest name that is read.
const MAX_NAME_BYTES: u64 = 4096;

/// What tells one file's content from another's. A file that is rewritten gets a new identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    modified: (i64, i64),
}

impl From<&Metadata> for FileId {
    fn from(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            size: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
        }
    }
}

/// The bytes of a binary. Clones share them.
#[derive(Clone, Debug)]
pub enum Source {
    File { file: Arc<File>, size: u64 },
    Memory(Arc<[u8]>),
}

impl Source {
    /// An open file.
    pub fn file(file: File) -> Result<Self> {
        Ok(Self::File { size: file.metadata()?.len(), file: Arc::new(file) })
    }

    /// The size when it was opened.
    pub fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    /// Exactly `length` bytes.
    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        ensure!(offset.checked_add(length).is_some_and(|end| end <= self.size()), "the file is cut short");
        match self {
            Self::File { file, .. } => {
                let mut bytes = Vec::new();
                bytes
                    .try_reserve_exact(length as usize)
                    .context("a part of the file is too large to read")?;
                bytes.resize(length as usize, 0);
                file.read_exact_at(&mut bytes, offset)?;
                Ok(bytes)
            }
            Self::Memory(bytes) => Ok(bytes[offset as usize..][..length as usize].to_vec()),
        }
    }

    /// `length` bytes, or fewer at the end of the file.
    pub fn read_up_to(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        self.read(offset, length.min(self.size().saturating_sub(offset)))
    }

    /// A range in pieces that are each a multiple of `unit`, so that little is in memory at once.
    pub fn pieces(&self, offset: u64, length: u64, unit: u64) -> impl Iterator<Item = Result<Vec<u8>>> {
        let piece = (64 << 10) / unit * unit;
        let starts = (0..length).step_by(piece as usize);
        starts.map(move |start| self.read(offset.saturating_add(start), piece.min(length - start)))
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
