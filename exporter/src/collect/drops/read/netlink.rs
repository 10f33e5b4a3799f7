//! Requests to the kernel over netlink.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use anyhow::Result;
use netlink_packet_core::{
    Emitable, ErrorBuffer, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

/// The most that the kernel puts in one part of an answer.
const PART_BYTES: usize = 32 << 10;

/// A socket, which stays in the namespace in which it was opened and keeps that alive.
pub struct Netlink(OwnedFd);

impl Netlink {
    /// One for links and qdiscs, in this thread's namespace.
    pub fn route() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkRoute)
    }

    /// One for conntrack, likewise.
    pub fn netfilter() -> io::Result<Self> {
        Self::open(SockProtocol::NetlinkNetFilter)
    }

    fn open(protocol: SockProtocol) -> io::Result<Self> {
        Ok(Self(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?))
    }

    /// Every object of a kind.
    pub fn dump<T>(
        &self,
        kind: u16,
        body: &impl Emitable,
        parse: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.request((kind, NLM_F_DUMP), body, parse)
    }

    /// The object that `body` names.
    pub fn get<T>(
        &self,
        kind: u16,
        body: &impl Emitable,
        parse: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.request((kind, 0), body, parse)?.pop())
    }

    fn request<T>(
        &self,
        (kind, flags): (u16, u16),
        body: &impl Emitable,
        parse: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (mut header, mut buffer, mut objects) =
            (NetlinkHeader::default(), vec![0; PART_BYTES], Vec::new());
        let length = header.buffer_len() + body.buffer_len();
        (header.message_type, header.flags, header.length) = (kind, NLM_F_REQUEST | flags, length as u32);
        header.emit(&mut buffer);
        body.emit(&mut buffer[header.buffer_len()..]);
        send(self.0.as_raw_fd(), &buffer[..length], MsgFlags::empty())?;
        let mut read = || {
            while !parse_part(self.receive(&mut buffer)?, &parse, &mut objects)? && flags == NLM_F_DUMP {}
            Ok(())
        };
        let answered: Result<()> = read();
        // The kernel refuses another dump until this one has been read to its end.
        while answered.is_err() && self.receive(&mut buffer).is_ok() {}
        answered.map(|()| objects)
    }

    /// The kernel has each part ready before it is asked for, so this never has to wait.
    fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let length = recv(self.0.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT)?;
        Ok(&buffer[..length])
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Adds the objects in a part of an answer, and says whether it ends a dump.
pub fn parse_part<T>(
    mut part: &[u8],
    parse: impl Fn(&[u8]) -> Result<T>,
    objects: &mut Vec<T>,
) -> Result<bool> {
    while !part.is_empty() {
        let message = NetlinkBuffer::new_checked(part)?;
        match message.message_type() {
            NLMSG_DONE => return Ok(true),
            NLMSG_ERROR => {
                let code = ErrorBuffer::new_checked(message.payload())?.code();
                return Err(io::Error::from_raw_os_error(code.map_or(0, |code| -code.get())).into());
            }
            _ => objects.push(parse(message.payload())?),
        }
        part = part.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}
