//! Network interfaces and their receive statistics.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
/// The most that the kernel puts in one part of a dump.
const DUMP_BYTES: usize = 32 << 10;
/// A flag in the type of an attribute that holds others.
const NESTED: u16 = 1 << 15;

/// What an interface is, as far as its counters are concerned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Has a driver and a wire of its own.
    Physical,
    /// Loopback, veth or netkit: a packet that the backlog refuses is not counted as received.
    #[default]
    Direct,
    /// A bridge, bond, VLAN or tunnel, which passes on what another device received.
    Stacked,
}

/// The receive side of `struct rtnl_link_stats64`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    pub packets: u64,
    pub dropped: u64,
    pub missed: u64,
    /// The greater of the FIFO and overrun errors, which drivers use for the same thing.
    pub fifo: u64,
    /// All errors, as the driver sums them.
    pub errors: u64,
    /// Length, CRC and frame errors.
    pub damaged: u64,
}

/// An interface at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// 0 outside the host's namespace.
    pub index: u32,
    /// The index of the device that it is enslaved to, or 0.
    pub master: u32,
    pub kind: Kind,
    /// Whether its other end is in another namespace, as with the host's side of a pod's veth.
    pub leads_elsewhere: bool,
    pub is_up: bool,
    pub rx: Statistics,
}

/// A route socket, which stays in the namespace in which it was opened.
pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens one in this thread's namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::NetlinkRoute,
        )?))
    }

    /// Every interface of the namespace.
    pub fn links(&self) -> io::Result<Vec<Link>> {
        let mut request = [0; MESSAGE_HEADER + LINK_HEADER];
        request[..4].copy_from_slice(&((MESSAGE_HEADER + LINK_HEADER) as u32).to_ne_bytes());
        request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
        request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
        send(self.0.as_raw_fd(), &request, MsgFlags::empty())?;
        let (mut links, mut buffer) = (Vec::new(), vec![0; DUMP_BYTES]);
        loop {
            // The kernel has each part ready before it is asked for, so this never has to wait.
            let length = recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT)?;
            let mut rest = &buffer[..length];
            while let Some(message) = rest.get(..word(rest, 0) as usize).filter(|m| m.len() >= MESSAGE_HEADER)
            {
                let body = &message[MESSAGE_HEADER..];
                match i32::from(half(message, 4)) {
                    libc::NLMSG_DONE => return Ok(links),
                    libc::NLMSG_ERROR => return Err(io::Error::from_raw_os_error(-(word(body, 0) as i32))),
                    _ => links.push(parse_link(body)),
                }
                rest = rest.get(message.len().next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

fn half(bytes: &[u8], offset: usize) -> u16 {
    u16::from_ne_bytes(field(bytes, offset))
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(field(bytes, offset))
}

fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(half(rest, 0));
        let attribute = (half(rest, 2) & !NESTED, rest.get(4..length)?);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

fn parse_link(body: &[u8]) -> Link {
    let flags = word(body, 8) as i32;
    let mut link = Link {
        index: word(body, 4),
        kind: if flags & libc::IFF_LOOPBACK == 0 { Kind::Physical } else { Kind::Direct },
        is_up: flags & libc::IFF_UP != 0,
        ..Link::default()
    };
    for (name, value) in attributes(body.get(LINK_HEADER..).unwrap_or_default()) {
        match name {
            libc::IFLA_IFNAME => link.name = crate::model::text::printable(value),
            libc::IFLA_MASTER => link.master = word(value, 0),
            libc::IFLA_LINK_NETNSID => link.leads_elsewhere = true,
            libc::IFLA_STATS64 => link.rx = parse_statistics(value),
            libc::IFLA_LINKINFO => match attributes(value).find(|(name, _)| *name == libc::IFLA_INFO_KIND) {
                Some((_, b"veth\0" | b"netkit\0")) => link.kind = Kind::Direct,
                // InfiniBand interfaces have a kind, though they are hardware.
                None | Some((_, b"ipoib\0")) => {}
                Some(_) => link.kind = Kind::Stacked,
            },
            _ => {}
        }
    }
    link
}

fn parse_statistics(bytes: &[u8]) -> Statistics {
    let [packets, _, _, _, errors, _, dropped, _, _, _, length, over, crc, frame, fifo, missed] =
        std::array::from_fn(|index| u64::from_ne_bytes(field(bytes, index * 8)));
    Statistics { packets, dropped, missed, fifo: fifo.max(over), errors, damaged: length + crc + frame }
}

/// The interfaces in `/proc/PID/net/dev`, which needs no privilege and adds `missed` to `dropped`.
/// One counts as up once it has carried a packet.
pub fn parse_net_dev(text: &str) -> Vec<Link> {
    let link = |line: &str| {
        let (name, numbers) = line.rsplit_once(':')?;
        let numbers: Vec<u64> = numbers.split_whitespace().map_while(|number| number.parse().ok()).collect();
        let &[_, packets, _, dropped, _, _, _, _, _, sent, ..] = numbers.as_slice() else { return None };
        Some(Link {
            name: crate::model::text::printable(name.trim().as_bytes()),
            is_up: packets + dropped + sent > 0,
            rx: Statistics { packets, dropped, ..Statistics::default() },
            ..Link::default()
        })
    };
    text.lines().filter_map(link).collect()
}

/// The interfaces of the default routes in `/proc/net/route` and `/proc/net/ipv6_route`.
pub fn default_routes<'a>(ipv4: &'a str, ipv6: &'a str) -> Vec<&'a str> {
    let columns = |line: &'a str| line.split_whitespace().collect::<Vec<_>>();
    let four = ipv4.lines().map(columns).filter(|row| row.get(7) == Some(&"00000000")).map(|row| row[0]);
    let six = ipv6.lines().map(columns).filter(|row| row.len() == 10 && row[1] == "00").map(|row| row[9]);
    four.chain(six).filter(|&name| name != "lo").collect()
}

/// The names of the interfaces by which packets enter the node.
pub fn uplinks(links: &[Link], patterns: &[String], routed: impl FnOnce() -> Vec<String>) -> Vec<String> {
    let is_physical = |index| links.iter().any(|link| link.index == index && link.kind == Kind::Physical);
    let chosen = links.iter().filter(|link| match patterns {
        // On Hyper-V a virtual function is enslaved to a synthetic NIC, which counts its packets too.
        [] => link.kind == Kind::Physical && link.is_up && !is_physical(link.master),
        _ => patterns.iter().any(|pattern| super::classify::matches(pattern, &link.name)),
    });
    let names: Vec<String> = chosen.map(|link| link.name.clone()).collect();
    if names.is_empty() && patterns.is_empty() { routed() } else { names }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(name: &str, index: u32, kind: Kind, master: u32) -> Link {
        Link { name: name.to_owned(), index, kind, master, is_up: true, ..Link::default() }
    }

    #[test]
    fn a_packet_enters_by_one_uplink_only() {
        let bonded = [link("bond0", 2, Kind::Stacked, 0), link("eno1", 3, Kind::Physical, 2)];
        assert_eq!(uplinks(&bonded, &[], Vec::new), ["eno1"]);
        assert_eq!(uplinks(&bonded, &["bond*".to_owned()], Vec::new), ["bond0"]);
        let hyper_v = [link("eth0", 2, Kind::Physical, 0), link("enP1s1", 3, Kind::Physical, 2)];
        assert_eq!(uplinks(&hyper_v, &[], Vec::new), ["eth0"]);
    }
}
