//! Network interfaces and their receive statistics.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::Result;
use netlink_packet_core::{
    Emitable, ErrorBuffer, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
    NlasIterator, Parseable, parse_u32,
};
use netlink_packet_route::link::{InfoKind, LinkFlags, LinkHeader, Stats64};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use procfs::{FromBufRead, net::InterfaceDeviceStatus};

use crate::{
    collect::drops::reading::{Link, LinkKind, LinkStatistics},
    model::text::printable,
};

/// The most that the kernel puts in one part of a dump.
const DUMP_BYTES: usize = 32 << 10;

/// A route socket, which stays in the namespace in which it was opened.
pub struct RouteSocket(OwnedFd);

impl RouteSocket {
    /// Opens one in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC;
        Ok(Self(socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?))
    }

    /// Every interface of the namespace.
    pub fn links(&self) -> Result<Vec<Link>> {
        let mut buffer = vec![0; DUMP_BYTES];
        let links = self.dump(&mut buffer);
        // The kernel refuses another dump until this one has been read to its end.
        while links.is_err() && self.receive(&mut buffer).is_ok() {}
        links
    }

    fn dump(&self, buffer: &mut [u8]) -> Result<Vec<Link>> {
        let (mut header, all) = (NetlinkHeader::default(), LinkHeader::default());
        let length = header.buffer_len() + all.buffer_len();
        (header.message_type, header.flags) = (libc::RTM_GETLINK, NLM_F_REQUEST | NLM_F_DUMP);
        header.length = length as u32;
        header.emit(buffer);
        all.emit(&mut buffer[header.buffer_len()..]);
        send(self.0.as_raw_fd(), &buffer[..length], MsgFlags::empty())?;

        let mut links = Vec::new();
        while !parse_dump(self.receive(buffer)?, &mut links)? {}
        Ok(links)
    }

    /// The kernel has each part ready before it is asked for, so this never has to wait.
    fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let length = recv(self.0.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT)?;
        Ok(&buffer[..length])
    }
}

/// Adds the interfaces in a part of a dump, and says whether it was the last part.
pub fn parse_dump(mut part: &[u8], links: &mut Vec<Link>) -> Result<bool> {
    while !part.is_empty() {
        let message = NetlinkBuffer::new_checked(part)?;
        match message.message_type() {
            NLMSG_DONE => return Ok(true),
            NLMSG_ERROR => {
                let code = ErrorBuffer::new_checked(message.payload())?.code();
                return Err(io::Error::from_raw_os_error(code.map_or(0, |code| -code.get())).into());
            }
            _ => links.push(parse_link(message.payload())?),
        }
        part = part.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}

/// Only the attributes in use are decoded. A whole `LinkMessage` has some forty more, and is refused
/// for any one of them, such as a name or an alias that is not UTF-8.
fn parse_link(message: &[u8]) -> Result<Link> {
    let header = LinkHeader::parse(message)?;
    let mut link = Link {
        index: header.index,
        kind: if header.flags.contains(LinkFlags::Loopback) { LinkKind::Direct } else { LinkKind::Physical },
        is_up: header.flags.contains(LinkFlags::Up),
        ..Link::default()
    };
    for attribute in NlasIterator::new(&message[header.buffer_len()..]) {
        let attribute = attribute?;
        match attribute.kind() {
            libc::IFLA_IFNAME => link.name = printable(attribute.value()),
            libc::IFLA_MASTER => link.master = parse_u32(attribute.value())?,
            libc::IFLA_LINK_NETNSID => link.leads_elsewhere = true,
            libc::IFLA_STATS64 => link.rx = received(&Stats64::parse(attribute.value())?),
            libc::IFLA_LINKINFO => link.kind = parse_kind(attribute.value())?.unwrap_or(link.kind),
            _ => {}
        }
    }
    Ok(link)
}

fn parse_kind(link_info: &[u8]) -> Result<Option<LinkKind>> {
    for attribute in NlasIterator::new(link_info) {
        let attribute = attribute?;
        if attribute.kind() == libc::IFLA_INFO_KIND {
            return Ok(Some(match InfoKind::parse(&attribute)? {
                InfoKind::Veth | InfoKind::Netkit => LinkKind::Direct,
                // InfiniBand interfaces have a kind, though they are hardware.
                InfoKind::Ipoib => LinkKind::Physical,
                _ => LinkKind::Stacked,
            }));
        }
    }
    Ok(None)
}

fn received(all: &Stats64) -> LinkStatistics {
    LinkStatistics {
        packets: all.rx_packets,
        dropped: all.rx_dropped,
        missed: all.rx_missed_errors,
        fifo: all.rx_fifo_errors.max(all.rx_over_errors),
        errors: all.rx_errors,
        damaged: all.rx_length_errors + all.rx_crc_errors + all.rx_frame_errors,
    }
}

/// The interfaces in `/proc/PID/net/dev`, and the packets that all of them have carried either way.
/// That file needs no privilege, and adds `missed` to `dropped`. An interface counts as up once it has
/// carried a packet.
pub fn parse_net_dev(text: &str) -> Result<(Vec<Link>, u64)> {
    let (mut links, mut traffic) = (Vec::new(), 0);
    for device in InterfaceDeviceStatus::from_buf_read(text.as_bytes())?.0.into_values() {
        let (packets, dropped) = (device.recv_packets, device.recv_drop);
        let carried = packets + dropped + device.sent_packets;
        traffic += carried;
        links.push(Link {
            name: printable(device.name.as_bytes()),
            is_up: carried > 0,
            rx: LinkStatistics { packets, dropped, ..LinkStatistics::default() },
            ..Link::default()
        });
    }
    Ok((links, traffic))
}
