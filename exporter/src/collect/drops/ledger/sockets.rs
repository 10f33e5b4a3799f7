//! The sockets that lose packets: who holds each, and what its own count says.

use std::collections::{BTreeMap, HashMap};

use super::{
    Entry,
    debt::{self, Debt},
    holders::Holders,
};
use crate::{
    collect::drops::{
        dropped::Socket,
        reading::{Amount, Owner, Protocol, Site, SocketCounts},
    },
    model::{SECOND, apportion},
};

/// A socket that has been closed keeps its owner for drops that are counted this much later.
const REMEMBERED: u64 = 60 * SECOND;

/// A namespace's inode, a protocol and a port.
pub type Address = (u64, Protocol, u16);

#[derive(Default)]
pub struct Sockets {
    ports: BTreeMap<Address, Port>,
    /// Each socket's count, by its inode; `None` before the first listing.
    drops: Option<HashMap<u64, u32>>,
    /// Whether they were listed at this reading.
    is_fresh: bool,
}

/// The sockets on one port.
#[derive(Default)]
struct Port {
    netns_cookie: u32,
    /// The same port of the namespace that had the inode before, whose last drops may be counted late.
    former: Option<Box<Port>>,
    /// Of the one that last dropped the most.
    owner: Owner,
    /// Whether the port is one that clients know: a listener's, or one that was asked for.
    is_fixed: bool,
    /// When it was found to be gone.
    closed: Option<u64>,
    debt: Debt,
    holders: Holders,
}

impl Port {
    /// Whether its sockets' counts have all its drops in them.
    fn is_whole(&self) -> bool {
        self.closed.is_none() && self.holders.last_closed().is_none()
    }
}

impl Sockets {
    /// Follows a reading, before its drops are counted.
    pub fn advance(&mut self, listed: Option<&[SocketCounts]>, now: u64) {
        for port in self.ports.values_mut().filter(|_| self.is_fresh) {
            port.debt.write_off();
            port.holders.write_off();
        }
        self.ports.retain(|_, port| port.closed.is_none_or(|closed| now - closed <= REMEMBERED));
        self.is_fresh = listed.is_some();
        let Some(listed) = listed else { return };
        let drops = listed.iter().map(|socket| (socket.inode, socket.drops)).collect();
        for port in self.ports.values_mut() {
            port.closed = port.closed.or(Some(now));
            port.debt.begin();
            port.holders.begin(&drops, now);
        }
        let before = self.drops.replace(drops);
        let gain = |socket: &SocketCounts| {
            let last = before
                .as_ref()
                .map_or(socket.drops, |before| before.get(&socket.inode).copied().unwrap_or(0));
            u64::from(socket.drops.wrapping_sub(last))
        };
        let mut listed: Vec<_> = listed.iter().map(|socket| (socket, gain(socket))).collect();
        // The last on each port names it, and a listener stands for its connections.
        listed.sort_by_key(|&(socket, gain)| (socket.is_listening, gain, socket.drops));
        for (socket, gain) in listed {
            let port = self.ports.entry((socket.netns_inode, socket.protocol, socket.port)).or_default();
            if port.netns_cookie != socket.netns_cookie {
                let former = Port { former: None, ..std::mem::take(port) };
                (port.netns_cookie, port.former) =
                    (socket.netns_cookie, former.closed.map(|_| Box::new(former)));
            }
            let is_udp = socket.protocol == Protocol::Udp;
            (port.owner, port.closed) = (socket.owner.clone(), None);
            port.is_fixed = socket.is_listening || (is_udp && socket.chose_its_port);
            if is_udp || socket.is_listening {
                port.debt.gain(gain);
                port.holders.add(&socket.owner, socket.inode, gain);
            }
        }
        self.ports.values_mut().for_each(|port| port.holders.forget(now.saturating_sub(REMEMBERED)));
    }

    /// Notes drops that have been counted.
    pub fn note(&mut self, Entry { site, amount }: &Entry) {
        if let Some(port) = self.counting(site) {
            port.debt.pay(amount.buffers);
        }
    }

    /// As many of a namespace's `buffers` as its sockets' counts account for, by port.
    pub fn explain(&self, inode: u64, protocol: Protocol, buffers: u64) -> Vec<(u16, u64)> {
        let debts = self.of(inode, protocol).map(|(_, port)| port.debt);
        self.by_port(inode, protocol, debt::explain(debts, if self.is_fresh { buffers } else { 0 }))
    }

    /// Shares `buffers` among the ports whose counts are not known now, as those last grew.
    pub fn guess(&self, inode: u64, protocol: Protocol, buffers: u64) -> Vec<(u16, u64)> {
        let weight = |port: &Port| if self.is_fresh && port.is_whole() { 0 } else { port.debt.last_gain };
        let weights = self.of(inode, protocol).map(|(_, port)| weight(port));
        self.by_port(inode, protocol, apportion(buffers, weights))
    }

    pub fn has(&self, address: Address) -> bool {
        self.ports.contains_key(&address)
    }

    /// Whether a port's count is known as of this reading.
    pub fn has_answered(&self, address: Address) -> bool {
        self.is_fresh && self.ports.get(&address).is_some_and(Port::is_whole)
    }

    /// The sockets of a loss, each with its packets.
    pub fn divide(&mut self, site: &Site, amount: Amount) -> Vec<(Option<Socket>, u64)> {
        let port = self.port_of(site).map(|port| &*port);
        let is_fixed = site.port_is_fixed || port.is_some_and(|port| port.is_fixed);
        let socket =
            |owner| Some(Socket { protocol: site.protocol?, port: is_fixed.then_some(site.port), owner });
        let owner = port.map(|port| port.owner.clone());
        let is_fresh = self.is_fresh;
        let divide = |port: &mut Port| port.holders.divide(amount.buffers, is_fresh, &port.owner);
        let shares = self.counting(site).map(divide).unwrap_or_default();
        if shares.is_empty() {
            return vec![(socket(owner), amount.packets)];
        }
        let packets = apportion(amount.packets, shares.iter().map(|&(_, buffers)| buffers));
        shares.into_iter().map(|(owner, _)| socket(Some(owner))).zip(packets).collect()
    }

    /// The port whose sockets' counts have a site's drops in them. A listener's lacks its connections'.
    fn counting(&mut self, site: &Site) -> Option<&mut Port> {
        let is_in_its_count = site.protocol == Some(Protocol::Udp) || !site.is_traced();
        self.port_of(site).filter(|_| is_in_its_count)
    }

    fn port_of(&mut self, site: &Site) -> Option<&mut Port> {
        let port = self.ports.get_mut(&(site.inode(), site.protocol?, site.port))?;
        match site.may_be_in(port.netns_cookie) {
            true => Some(port),
            false => port.former.as_deref_mut().filter(|former| site.may_be_in(former.netns_cookie)),
        }
    }

    fn of(&self, inode: u64, protocol: Protocol) -> impl Iterator<Item = (u16, &Port)> + Clone {
        self.ports
            .range((inode, protocol, 0)..=(inode, protocol, u16::MAX))
            .map(|(&(.., number), port)| (number, port))
    }

    fn by_port(&self, inode: u64, protocol: Protocol, shares: Vec<u64>) -> Vec<(u16, u64)> {
        self.of(inode, protocol)
            .map(|(number, _)| number)
            .zip(shares)
            .filter(|&(_, share)| share > 0)
            .collect()
    }
}
