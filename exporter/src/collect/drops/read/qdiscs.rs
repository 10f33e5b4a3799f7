//! The drops of each interface's qdisc.

use anyhow::Result;
use netlink_packet_core::{Emitable, NlasIterator};
use netlink_packet_route::tc::{TcHandle, TcHeader, TcStats};

use super::netlink::Netlink;
use crate::{collect::drops::reading::QdiscCounts, model::text::printable};

/// The root qdiscs that have dropped packets, in the route socket's namespace.
pub fn dump(socket: &Netlink) -> Result<Vec<QdiscCounts>> {
    let roots = socket.dump(libc::RTM_GETQDISC, &TcHeader::default(), parse_root)?;
    let counts = |(header, drops): (TcHeader, u32)| {
        let index = header.index as u32;
        // The interface may be gone by now.
        let name = rustix::net::netdevice::index_to_name(socket, index).unwrap_or_default();
        QdiscCounts { index, interface: printable(name.as_bytes()), handle: header.handle.into(), drops }
    };
    Ok(roots.into_iter().flatten().filter(|&(_, drops)| drops > 0).map(counts).collect())
}

/// The qdisc and its drops; `None` for a child, or for a qdisc that only holds filters.
fn parse_root(message: &[u8]) -> Result<Option<(TcHeader, u32)>> {
    let header = TcHeader::parse(message)?;
    for attribute in NlasIterator::new(&message[header.buffer_len()..]) {
        let attribute = attribute?;
        if header.parent == TcHandle::ROOT && attribute.kind() == libc::TCA_STATS {
            return Ok(Some((header, TcStats::parse(attribute.value())?.drops)));
        }
    }
    Ok(None)
}
