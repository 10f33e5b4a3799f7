//! A folder of pilotlight's own files. A disk can hang too, so the reader process does this work as well.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Seek, Write},
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    channel::Channel,
    wire::{FolderRequest, Packet, Request},
};

/// The way to a folder. Each call waits for the disk until a deadline, and none while an earlier one is overdue.
pub struct Folder {
    root: PathBuf,
    deadline: Duration,
    channel: Mutex<Option<Channel>>,
}

impl Folder {
    /// Nothing is opened yet. `root` is absolute.
    pub fn at(root: PathBuf, deadline: Duration) -> Self {
        Self { root, deadline, channel: Mutex::default() }
    }

    /// Makes the folder and these folders in it, and locks it for as long as this lives. True if the lock
    /// is new, so that others may have changed the folder. `WouldBlock` if another process has it.
    pub fn claim(&self, inner: &[&str]) -> io::Result<bool> {
        let inner = inner.iter().map(|&name| name.to_owned()).collect();
        Ok(self.ask(FolderRequest::Claim { inner }, "", None)?.bytes == [1])
    }

    /// The names and sizes of the files in one of its folders; none if there is no such folder.
    pub fn list(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        Ok(serde_json::from_slice(&content(self.ask(FolderRequest::List, folder, None)?)?)?)
    }

    /// A whole file.
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        content(self.ask(FolderRequest::Read, path, None)?)
    }

    /// Puts a file in place whole, for its owner alone, and returns once it is on the disk.
    pub fn write(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        self.ask(FolderRequest::Write, path, Some(in_memory(bytes)?)).map(drop)
    }

    /// Removes a file, if it is there.
    pub fn remove(&self, path: &str) -> io::Result<()> {
        self.ask(FolderRequest::Remove, path, None).map(drop)
    }

    fn ask(&self, request: FolderRequest, path: &str, with: Option<OwnedFd>) -> io::Result<Packet> {
        let request = Request::InFolder { request, path: self.root.join(path).into() };
        let mut channel = self.channel.lock();
        let open = match &mut *channel {
            Some(open) => open,
            closed => closed.insert(Channel::connect_within(self.deadline)?),
        };
        match open.exchange(&request, with.as_ref().map(AsFd::as_fd)) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(io::Error::new(
                ErrorKind::TimedOut,
                format!("the disk has not answered for {:?}", self.deadline),
            )),
            // The reader has ended, and the lock with it.
            Err(error) => {
                *channel = None;
                Err(error)
            }
        }
    }
}

/// A file in memory, which carries more than a packet does.
pub(super) fn in_memory(bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("pilotlight", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file.into())
}

fn content(answer: Packet) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::from(answer.descriptor.ok_or(rustix::io::Errno::MFILE)?).read_to_end(&mut bytes)?;
    Ok(bytes)
}
