//! The MTUs of an interface, and of those that it passes packets to.

use anyhow::{Context, Result};
use netlink_packet_core::{Emitable, NlasIterator, parse_i32, parse_u32};
use netlink_packet_route::link::{LinkAttribute, LinkHeader, LinkMessage};

use crate::{
    collect::drops::read::netlink::Netlink,
    model::{Limit, text::printable},
};

const MAX_OTHERS: usize = 4;

#[derive(Default)]
struct Link {
    index: u32,
    name: String,
    mtu: u32,
    master: u32,
    /// The index of a veth's other end, and the id of that end's namespace if it is another.
    peer: u32,
    peer_id: Option<i32>,
}

/// The other end of a veth, and the ports of the same bridge that have another MTU.
pub fn mtus(route: &Netlink, interface: &str) -> Result<Limit> {
    let links = route.dump(libc::RTM_GETLINK, &LinkHeader::default(), parse)?;
    let own = links.iter().find(|link| link.name == interface).context("the interface is gone")?;
    let mut request = LinkMessage::default();
    request.header.index = own.peer;
    request.attributes.extend(own.peer_id.map(LinkAttribute::IfNetnsId));
    // Asking about another namespace takes CAP_NET_ADMIN.
    let peer = (own.peer != 0).then(|| route.get(libc::RTM_GETLINK, &request, parse).ok()?).flatten();
    let ports =
        links.iter().filter(|link| own.master != 0 && link.master == own.master && link.mtu != own.mtu);
    let others = peer.iter().chain(ports).take(MAX_OTHERS).map(|link| (link.name.clone(), link.mtu));
    Ok(Limit::Mtu { mtu: own.mtu, others: others.collect() })
}

fn parse(message: &[u8]) -> Result<Link> {
    let header = LinkHeader::parse(message)?;
    let mut link = Link { index: header.index, ..Link::default() };
    for attribute in NlasIterator::new(&message[header.buffer_len()..]) {
        let attribute = attribute?;
        match attribute.kind() {
            libc::IFLA_IFNAME => link.name = printable(attribute.value()),
            libc::IFLA_MTU => link.mtu = parse_u32(attribute.value())?,
            libc::IFLA_MASTER => link.master = parse_u32(attribute.value())?,
            libc::IFLA_LINK => link.peer = parse_u32(attribute.value())?,
            libc::IFLA_LINK_NETNSID => link.peer_id = Some(parse_i32(attribute.value())?),
            _ => {}
        }
    }
    if link.peer == link.index && link.peer_id.is_none() {
        link.peer = 0;
    }
    Ok(link)
}
