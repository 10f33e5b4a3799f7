//! The sockets that lose packets: who holds each, and what its own count says.

use std::collections::{BTreeMap, HashMap};

use super::Entry;
use crate::{
    collect::drops::{
        dropped::Socket,
        reading::{Owner, Protocol, Site, SocketCounts},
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
    /// Of the one that last dropped the most.
    owner: Owner,
    /// Whether the port is one that clients know: a listener's, or one that was asked for.
    is_fixed: bool,
    /// When it was found to be gone.
    closed: Option<u64>,
    /// What the sockets' counts have gained: at the last listing, and at the last at which they gained any.
    gained: u64,
    last_gain: u64,
    /// What they have gained, less what has been counted for the port.
    owed: i64,
}

impl Sockets {
    /// Follows a reading, before its drops are counted.
    pub fn advance(&mut self, listed: Option<&[SocketCounts]>, now: u64) {
        // The sockets are read last. Of their excess, only what the next counters may explain is kept.
        for port in self.ports.values_mut().filter(|_| self.is_fresh) {
            port.owed = port.owed.clamp(0, port.gained as i64);
        }
        self.ports.retain(|_, port| port.closed.is_none_or(|closed| now - closed <= REMEMBERED));
        self.is_fresh = listed.is_some();
        let Some(listed) = listed else { return };
        for port in self.ports.values_mut() {
            (port.closed, port.gained) = (port.closed.or(Some(now)), 0);
        }
        let before = self.drops.replace(listed.iter().map(|socket| (socket.inode, socket.drops)).collect());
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
            let is_udp = socket.protocol == Protocol::Udp;
            let gain = if is_udp || socket.is_listening { gain } else { 0 };
            (port.owner, port.is_fixed) =
                (socket.owner.clone(), socket.is_listening || (is_udp && socket.chose_its_port));
            (port.closed, port.gained, port.owed) = (None, port.gained + gain, port.owed + gain as i64);
            port.last_gain = if port.gained > 0 { port.gained } else { port.last_gain };
        }
    }

    /// Notes drops that have been counted.
    pub fn note(&mut self, Entry { site, amount }: &Entry) {
        let is_in_its_count = site.protocol == Some(Protocol::Udp) || !site.is_traced();
        if let Some(port) =
            address(site).filter(|_| is_in_its_count).and_then(|address| self.ports.get_mut(&address))
        {
            port.owed -= amount.buffers as i64;
        }
    }

    /// As many of a namespace's `buffers` as its sockets' counts account for, by port. What the last listing
    /// left comes first: unlike this one's gains, it was all dropped before the counter was read.
    pub fn explain(&self, inode: u64, protocol: Protocol, mut buffers: u64) -> Vec<(u16, u64)> {
        let owed = |port: &Port| if self.is_fresh { port.owed.max(0) as u64 } else { 0 };
        let mut settle = |debt: &dyn Fn(&Port) -> u64| {
            let paid = buffers.min(self.of(inode, protocol).map(|(_, port)| debt(port)).sum());
            buffers -= paid;
            self.share(inode, protocol, paid, debt)
        };
        [settle(&|port| owed(port).saturating_sub(port.gained)), settle(&|port| owed(port).min(port.gained))]
            .concat()
    }

    /// Shares `buffers` among the ports whose counts are not known now, as those last grew.
    pub fn guess(&self, inode: u64, protocol: Protocol, buffers: u64) -> Vec<(u16, u64)> {
        self.share(inode, protocol, buffers, |port| {
            if self.is_fresh && port.closed.is_none() { 0 } else { port.last_gain }
        })
    }

    pub fn has(&self, address: Address) -> bool {
        self.ports.contains_key(&address)
    }

    /// Whether a port's count is known as of this reading.
    pub fn has_answered(&self, address: Address) -> bool {
        self.is_fresh && self.ports.get(&address).is_some_and(|port| port.closed.is_none())
    }

    /// The socket of a loss.
    pub fn at(&self, site: &Site) -> Option<Socket> {
        let port = address(site).and_then(|address| self.ports.get(&address));
        let is_fixed = site.port_is_fixed || port.is_some_and(|port| port.is_fixed);
        let owner = port.map(|port| port.owner.clone());
        Some(Socket { protocol: site.protocol?, port: is_fixed.then_some(site.port), owner })
    }

    fn of(&self, inode: u64, protocol: Protocol) -> impl Iterator<Item = (u16, &Port)> + Clone {
        self.ports
            .range((inode, protocol, 0)..=(inode, protocol, u16::MAX))
            .map(|(&(.., number), port)| (number, port))
    }

    fn share(
        &self,
        inode: u64,
        protocol: Protocol,
        buffers: u64,
        weight: impl Fn(&Port) -> u64,
    ) -> Vec<(u16, u64)> {
        let shares = apportion(buffers, self.of(inode, protocol).map(|(_, port)| weight(port)));
        self.of(inode, protocol)
            .map(|(number, _)| number)
            .zip(shares)
            .filter(|&(_, share)| share > 0)
            .collect()
    }
}

fn address(site: &Site) -> Option<Address> {
    Some((site.inode(), site.protocol?, site.port))
}
