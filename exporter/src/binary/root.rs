use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2},
    sys::stat::{Mode, SFlag, fstat},
};

/// A root directory, such as a container's. Paths and symbolic links never lead out of it.
/// It holds nothing open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root(PathBuf);

impl Root {
    /// The root at a path of ours.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// pilotlight's own root.
    pub fn own() -> Self {
        Self::at("/")
    }

    /// Resolves a path without opening what it names.
    pub fn locate(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
        let root = open(&self.0, flags | OFlag::O_DIRECTORY, Mode::empty())?;
        let how = OpenHow::new()
            .flags(flags)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        Ok(openat2(&root, path, how)?)
    }

    /// Opens a regular file for reading.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        Self::open_located(&self.locate(path)?)
    }

    /// Opens what an `O_PATH` descriptor names, if it is a regular file: opening a FIFO would
    /// block, and opening a device can act on it.
    pub fn open_located(located: &OwnedFd) -> io::Result<File> {
        if SFlag::from_bits_truncate(fstat(located)?.st_mode) & SFlag::S_IFMT != SFlag::S_IFREG {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        File::open(format!("/proc/self/fd/{}", located.as_raw_fd()))
    }
}
