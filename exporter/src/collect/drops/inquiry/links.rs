//! The MTUs of an interface, and of those that it passes packets to.

use anyhow::{Context, Result};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};

use crate::{
    collect::drops::read::{
        links::{dump, parse_link},
        netlink::Netlink,
    },
    model::Limit,
};

const MAX_OTHERS: usize = 4;

/// The other end of a veth, and the ports of the same bridge that have another MTU.
pub fn mtus(route: &Netlink, interface: &str) -> Result<Limit> {
    let links = dump(route)?;
    let own = links.iter().find(|link| link.name == interface).context("the interface is gone")?;
    let mut request = LinkMessage::default();
    request.header.index = own.peer;
    request.attributes.extend(own.peer_id.map(LinkAttribute::IfNetnsId));
    let has_peer = own.peer != 0 && (own.peer != own.index || own.peer_id.is_some());
    // Asking about another namespace takes CAP_NET_ADMIN.
    let peer = has_peer.then(|| route.get(libc::RTM_GETLINK, &request, parse_link).ok()?).flatten();
    let ports =
        links.iter().filter(|link| own.master != 0 && link.master == own.master && link.mtu != own.mtu);
    let others = peer.iter().chain(ports).take(MAX_OTHERS).map(|link| (link.name.clone(), link.mtu));
    Ok(Limit::Mtu { mtu: own.mtu, others: others.collect() })
}
