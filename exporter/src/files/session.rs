//! Carries out requests. These are the only system calls that can wait for a stranger's file system.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
    path::Path,
};

use pilotlight_bpf::probe::lease::Lease;
use rustix::{
    fs::{Dir, FileType, Mode, OFlags, fstatfs, open},
    io::Errno,
};

use super::{
    folder_session::FolderSession,
    memory, resolve,
    stalls::{Group, Place, Stalls},
    wire::{About, PIECE_BYTES, Packet, Request},
};

const MAX_LISTING_BYTES: usize = 1 << 20;

/// One client's look-ups, or one open file.
#[derive(Default)]
pub(super) struct Session {
    /// `None` if every file is given all the time that it takes.
    stalls: Option<&'static Stalls>,
    open: Option<(Place, Content)>,
    folder: FolderSession,
}

struct Content {
    lease: Option<Lease>,
    file: File,
    /// The names in a directory.
    listing: Option<Vec<u8>>,
}

impl Session {
    pub fn guarded_by(stalls: &'static Stalls) -> Self {
        Self { stalls: Some(stalls), open: None, folder: FolderSession::default() }
    }

    pub fn answer(&mut self, request: &Request, descriptor: Option<BorrowedFd>) -> io::Result<Packet> {
        match request {
            Request::Locate { root, path } => {
                let located = match root {
                    Some(root) => resolve::in_root(self, self.follow(root.as_ref())?, path.as_ref()),
                    None => self.follow(path.as_ref()),
                }?;
                let bytes = serde_json::to_vec(&About::cached(&located)?)?;
                Ok(Packet { bytes, descriptor: Some(located) })
            }
            Request::Open => {
                // The kernel drops a descriptor for which the receiver has no room.
                let located = descriptor.ok_or(Errno::MFILE)?;
                let about = About::cached(located)?;
                let place = Place::new(Some(Group::Files(about.device)), about.inode);
                self.open(place, format!("/proc/self/fd/{}", located.as_raw_fd()).as_ref())
            }
            Request::OpenOfProcess { path } => self.open(place_of(path.as_ref()), path.as_ref()),
            Request::Memory { pid, tid, ranges } => {
                let bytes = self.attend(Place::new(None, pid), || memory::answer(*pid, *tid, ranges))?;
                Ok(Packet { bytes, descriptor: None })
            }
            Request::InFolder { request, path } => self.folder.answer(request, path.as_ref(), descriptor),
            // The kernel knows this without asking the file system.
            Request::IsWanted => {
                let lease = self.open.as_ref().ok_or(Errno::BADF)?.1.lease.iter();
                Ok(Packet { bytes: lease.map(|lease| lease.is_wanted().into()).collect(), descriptor: None })
            }
            _ => {
                let (place, mut content) = self.open.take().ok_or(Errno::BADF)?;
                let bytes = self.attend(place, || content.answer(request));
                self.open = Some((place, content));
                Ok(Packet { bytes: bytes?, descriptor: None })
            }
        }
    }

    pub fn attend<T>(&self, place: Place, operation: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match self.stalls {
            Some(stalls) => stalls.attend(place, operation),
            None => operation(),
        }
    }

    fn follow(&self, path: &Path) -> io::Result<OwnedFd> {
        self.attend(place_of(path), || Ok(open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))
    }

    fn open(&mut self, place: Place, path: &Path) -> io::Result<Packet> {
        let (content, about) = self.attend(place, || {
            // Without waiting for the holder of a lease.
            let file = File::from(open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
            let about = About::current(&file)?;
            let listing = (about.kind() == FileType::Directory).then(|| list(&file)).transpose()?;
            Ok((Content { lease: None, file, listing }, about))
        })?;
        self.open = Some((place, content));
        Ok(Packet { bytes: serde_json::to_vec(&about)?, descriptor: None })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let (Some(stalls), Some((place, content))) = (self.stalls, self.open.take()) {
            stalls.watch(place, || drop(content));
        }
    }
}

impl Content {
    fn answer(&mut self, request: &Request) -> io::Result<Vec<u8>> {
        match *request {
            Request::Read { offset, length } => self.read(offset, length.min(PIECE_BYTES)),
            Request::Lease => match Lease::take(&self.file) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !is_remote(&self.file) => Err(error),
                lease => {
                    self.lease = lease.ok();
                    Ok(Vec::new())
                }
            },
            _ => Ok(serde_json::to_vec(&About::current(&self.file)?)?),
        }
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        if let Some(listing) = &self.listing {
            return Ok(listing.iter().skip(offset as usize).take(length).copied().collect());
        }
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            match self.file.read_at(&mut bytes[filled..], offset.saturating_add(filled as u64))? {
                0 => break,
                read => filled += read,
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }
}

/// By its directory, since all that lies in a process's waits for the same lock.
fn place_of(path: &Path) -> Place {
    Place::new(None, path.parent())
}

fn list(directory: &File) -> io::Result<Vec<u8>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        if names.len() >= MAX_LISTING_BYTES {
            break;
        } else if ![c".", c".."].contains(&entry.file_name()) {
            names.extend(entry.file_name().to_bytes_with_nul());
        }
    }
    Ok(names)
}

/// NFS and SMB refuse a lease as if the file were being written, unless the server has granted one.
fn is_remote(file: &File) -> bool {
    const NFS_CIFS_SMB2: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    fstatfs(file).is_ok_and(|about| NFS_CIFS_SMB2.contains(&(about.f_type as u32)))
}
