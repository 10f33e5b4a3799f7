//! Roots, and the files in them.

use std::{
    fmt, fs,
    io::{self, ErrorKind, Read},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::{
    channel::{Channel, ask_briefly, noted},
    wire::{About, PIECE_BYTES, Request},
};

/// A root directory, such as a container's. Paths and symbolic links never lead out of it.
/// It holds nothing open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root(PathBuf);

impl Root {
    /// The root at an absolute path of ours.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// pilotlight's own root.
    pub fn own() -> Self {
        Self::at("/")
    }

    /// Resolves a path without opening what it names.
    pub fn locate(&self, path: &Path) -> io::Result<Located> {
        Located::ask(Some(&self.0), path)
    }

    /// Opens a regular file for reading.
    pub fn open(&self, path: &Path) -> io::Result<Opened> {
        self.locate(path)?.open()
    }

    /// The names in a directory.
    pub fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        self.locate(path)?.open_as(FileType::Directory)?.read_to_end(&mut names)?;
        Ok(String::from_utf8_lossy(&names).split_terminator('\0').map(String::from).collect())
    }
}

/// A file that is found and not opened. Holding and dropping it never wait for its file system.
pub struct Located {
    /// Of the kind `O_PATH`.
    pub descriptor: OwnedFd,
    /// As far as the kernel had it cached.
    pub about: About,
}

impl Located {
    /// Resolves a path of ours, which may lead through a process's links in `/proc`.
    pub fn follow(path: &Path) -> io::Result<Self> {
        Self::ask(None, &std::path::absolute(path)?)
    }

    /// Its path, as the kernel writes it in `maps`.
    pub fn path(&self) -> PathBuf {
        fs::read_link(format!("/proc/self/fd/{}", self.descriptor.as_raw_fd())).unwrap_or_default()
    }

    /// Opens it if it is a regular file: opening a FIFO would block, and opening a device can act on it.
    pub fn open(&self) -> io::Result<Opened> {
        self.open_as(FileType::RegularFile)
    }

    fn open_as(&self, kind: FileType) -> io::Result<Opened> {
        if self.about.kind() != kind {
            return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
        }
        Opened::ask(&Request::Open, Some(&self.descriptor), self.path())
    }

    fn ask(root: Option<&Path>, path: &Path) -> io::Result<Self> {
        let answer = ask_briefly(&Request::Locate { root: root.map(Into::into), path: path.into() }, path)?;
        let descriptor =
            answer.descriptor.ok_or_else(|| noted(io::Error::from_raw_os_error(libc::EMFILE)))?;
        Ok(Self { descriptor, about: serde_json::from_slice(&answer.bytes)? })
    }
}

/// A file that is open for reading.
pub struct Opened {
    /// As of when it was opened.
    pub about: About,
    name: PathBuf,
    channel: Mutex<Channel>,
    /// How far [`Read`] has come.
    position: u64,
}

impl Opened {
    /// A file of a process in `/proc`. Reading `maps` waits for as long as the process holds its memory's lock.
    pub fn of_process(path: PathBuf) -> io::Result<Self> {
        Self::ask(&Request::OpenOfProcess { path: path.clone().into() }, None, path)
    }

    /// `length` bytes, or fewer at the end of the file.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = self.request(&Request::Read { offset, length })?;
        let mut last = bytes.len();
        while last == PIECE_BYTES && bytes.len() < length {
            let (offset, length) = (offset.saturating_add(bytes.len() as u64), length - bytes.len());
            let piece = self.request(&Request::Read { offset, length })?;
            bytes.try_reserve_exact(length)?;
            bytes.extend(&piece);
            last = piece.len();
        }
        Ok(bytes)
    }

    /// What `stat` says now.
    pub fn about_now(&self) -> io::Result<About> {
        Ok(serde_json::from_slice(&self.request(&Request::About)?)?)
    }

    /// Holds back writers until the file is closed, if the kernel grants that. `WouldBlock` if it has a writer.
    pub fn lease(&self) -> io::Result<()> {
        self.request(&Request::Lease).map(drop)
    }

    /// Whether a writer is being held back; `None` without a lease.
    pub fn is_wanted(&self) -> io::Result<Option<bool>> {
        Ok(self.request(&Request::IsWanted)?.first().map(|&wanted| wanted == 1))
    }

    fn ask(request: &Request, located: Option<&OwnedFd>, name: PathBuf) -> io::Result<Self> {
        let mut channel = Channel::connect()?;
        let about = serde_json::from_slice(&channel.ask(request, located.map(AsFd::as_fd), &name)?.bytes)?;
        Ok(Self { about, name, channel: Mutex::new(channel), position: 0 })
    }

    fn request(&self, request: &Request) -> io::Result<Vec<u8>> {
        Ok(self.channel.lock().ask(request, None, &self.name)?.bytes)
    }
}

impl Read for Opened {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.read_at(self.position, buffer.len().min(PIECE_BYTES))?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(out)
    }
}
