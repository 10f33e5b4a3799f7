//! What pilotlight and its reader say to each other, one packet at a time.

use std::{
    ffi::OsString,
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    cmsg_space,
    fs::{AtFlags, FileType, StatxFlags, makedev, statx},
    io::retry_on_intr,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
};
use serde::{Deserialize, Serialize};

/// The most that one request reads. A socket's usual buffer has room for it.
pub(super) const PIECE_BYTES: usize = 64 << 10;

/// After one of the two that open a file, the others are about that file.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Without a root, the path may lead through the links in `/proc`. Answered with an `O_PATH` descriptor.
    Locate {
        root: Option<OsString>,
        path: OsString,
    },
    /// Comes with such a descriptor. A directory then reads as its names, each ended by a NUL.
    Open,
    OpenOfProcess {
        path: OsString,
    },
    Read {
        offset: u64,
        length: usize,
    },
    About,
    /// Needs no open file.
    Memory {
        pid: u32,
        tid: u32,
        ranges: Vec<(u64, usize)>,
    },
    Lease,
    IsWanted,
    /// About a folder of pilotlight's own, which is never given up for being slow.
    InFolder {
        request: FolderRequest,
        path: OsString,
    },
}

/// Content travels in a file in memory, whose descriptor comes with the request or the answer.
#[derive(Serialize, Deserialize)]
pub(super) enum FolderRequest {
    Claim { inner: Vec<String> },
    List,
    Read,
    Write,
    Remove,
}

/// What `stat` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, u32),
    pub changed: (i64, u32),
    mode: u16,
}

impl About {
    /// What the kernel has cached, which takes no word from a server.
    pub(super) fn cached(file: impl AsFd) -> io::Result<Self> {
        Self::read(file, AtFlags::STATX_DONT_SYNC)
    }

    pub(super) fn current(file: impl AsFd) -> io::Result<Self> {
        Self::read(file, AtFlags::empty())
    }

    pub(super) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode.into())
    }

    fn read(file: impl AsFd, flags: AtFlags) -> io::Result<Self> {
        let about = statx(file, "", flags | AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?;
        Ok(Self {
            device: makedev(about.stx_dev_major, about.stx_dev_minor),
            inode: about.stx_ino,
            size: about.stx_size,
            modified: (about.stx_mtime.tv_sec, about.stx_mtime.tv_nsec),
            changed: (about.stx_ctime.tv_sec, about.stx_ctime.tv_nsec),
            mode: about.stx_mode,
        })
    }
}

/// Some bytes, and perhaps a descriptor.
#[derive(Default)]
pub(super) struct Packet {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

pub(super) fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Never waits. `status` is 0, or the number of an error.
pub(super) fn send(socket: impl AsFd, status: i32, bytes: &[u8], with: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let (mut control, status) = (SendAncillaryBuffer::new(&mut space), status.to_ne_bytes());
    if with.is_some() {
        control.push(SendAncillaryMessage::ScmRights(with.as_slice()));
    }
    let parts = [IoSlice::new(&status), IoSlice::new(bytes)];
    net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    Ok(())
}

/// The next packet, or the error that was sent in its place. The outer error is the socket's own.
pub(super) fn receive(socket: impl AsFd, flags: RecvFlags) -> io::Result<io::Result<Packet>> {
    let peek = || net::recv(&socket, &mut [0u8; 0][..], flags | RecvFlags::PEEK | RecvFlags::TRUNC);
    let mut status = [0; 4];
    let length = retry_on_intr(peek)?.1.checked_sub(status.len()).ok_or(ErrorKind::BrokenPipe)?;
    let (mut bytes, mut space) = (vec![0; length], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut status), IoSliceMut::new(&mut bytes)];
    net::recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok(match i32::from_ne_bytes(status) {
        0 => Ok(Packet { bytes, descriptor }),
        error => Err(io::Error::from_raw_os_error(error)),
    })
}
