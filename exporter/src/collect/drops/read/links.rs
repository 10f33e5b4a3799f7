//! Network interfaces and their receive statistics.

use anyhow::Result;
use netlink_packet_core::{Emitable, NlasIterator, Parseable, parse_i32, parse_u32};
use netlink_packet_route::link::{InfoKind, LinkFlags, LinkHeader, Stats64};
use procfs::{FromBufRead, net::InterfaceDeviceStatus};

use super::netlink::Netlink;
use crate::{
    collect::drops::reading::{Link, LinkKind, LinkStatistics},
    model::text::printable,
};

/// Every interface of the route socket's namespace.
pub fn dump(socket: &Netlink) -> Result<Vec<Link>> {
    socket.dump(libc::RTM_GETLINK, &LinkHeader::default(), parse_link)
}

/// Only the attributes in use are decoded. A whole `LinkMessage` has some forty more, and is refused
/// for any one of them, such as a name or an alias that is not UTF-8.
pub fn parse_link(message: &[u8]) -> Result<Link> {
    let header = LinkHeader::parse(message)?;
    let mut link = Link {
        index: header.index,
        kind: if header.flags.contains(LinkFlags::Loopback) { LinkKind::Direct } else { LinkKind::Physical },
        is_up: header.flags.contains(LinkFlags::Up),
        has_carrier: header.flags.contains(LinkFlags::LowerUp),
        ..Link::default()
    };
    for attribute in NlasIterator::new(&message[header.buffer_len()..]) {
        let attribute = attribute?;
        match attribute.kind() {
            libc::IFLA_IFNAME => link.name = printable(attribute.value()),
            libc::IFLA_MASTER => link.master = parse_u32(attribute.value())?,
            libc::IFLA_MTU => link.mtu = parse_u32(attribute.value())?,
            libc::IFLA_LINK => link.peer = parse_u32(attribute.value())?,
            libc::IFLA_LINK_NETNSID => link.peer_id = Some(parse_i32(attribute.value())?),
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
        unhandled: all.rx_nohandler,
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
