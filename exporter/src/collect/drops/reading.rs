//! What the kernel says of its packets at one moment: plain data, with every count cumulative.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use super::{
    classify::Direction,
    counters::{COUNTED, Counters},
    drivers::DriverCounts,
    location::Victim,
};
use crate::model::{StackPool, Workload};

/// Every source of drops but the tracepoint, read together and after it.
#[derive(Clone, Debug, Default)]
pub struct NetworkReading {
    /// By the monotonic clock.
    pub time: u64,
    /// One for each CPU that is online.
    pub softnet: Vec<SoftnetCounts>,
    /// The host's among them.
    pub namespaces: Vec<NamespaceCounts>,
    /// The host's interfaces by which packets enter the node.
    pub uplinks: Vec<String>,
    /// The most entries of each conntrack table; `None` without conntrack.
    pub conntrack_limit: Option<u64>,
    /// `None` if they were not read this time.
    pub sockets: Option<Vec<SocketCounts>>,
}

/// What a reading must hold, given what the tracepoint has just seen. The rest is read when it is due.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Every counter of every namespace.
    pub all_counters: bool,
    /// Every counter of these, by inode.
    pub counters: BTreeSet<u64>,
    /// There is no tracepoint, so every counter of every namespace that has carried packets.
    pub is_untraced: bool,
    /// The conntrack statistics of these namespaces, by inode.
    pub conntrack: BTreeSet<u64>,
    /// The owners of the sockets on these ports.
    pub ports: BTreeSet<u16>,
}

/// What the program on `kfree_skb` has counted.
#[derive(Clone, Debug, Default)]
pub struct TracedCounts {
    /// When the program was loaded. Another program counts from zero.
    pub loaded: u64,
    /// The reasons that this kernel gives.
    pub reasons: Arc<BTreeSet<String>>,
    /// The share of drops that it sees now.
    pub coverage: f64,
    /// The nanoseconds for which that has been below 1.
    pub estimated: u64,
    /// In the order of their ids.
    pub sites: Vec<SiteCount>,
    /// Packets for which the kernel's table had no slot.
    pub table_full: u64,
    /// Drops that interrupted the program itself.
    pub nested: u64,
}

/// What was dropped at one site.
#[derive(Clone, Debug)]
pub struct SiteCount {
    /// A program never gives the same number to two sites.
    pub id: u64,
    pub site: Arc<Site>,
    pub seen: Amount,
    /// The packets, scaled up for the time that the program was detached.
    pub estimate: f64,
}

/// GRO and GSO join packets in one buffer, which the kernel's counters count once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub packets: u64,
    pub buffers: u64,
}

impl Amount {
    /// On average; 1 if there are none.
    pub fn packets_in_a_buffer(self) -> f64 {
        if self.buffers == 0 { 1.0 } else { self.packets as f64 / self.buffers as f64 }
    }
}

/// One reason, at one place in the kernel's code, for one victim. What is not known is empty or 0.
#[derive(Clone, Debug, Default)]
pub struct Site {
    /// As the label has it.
    pub reason: String,
    pub function: String,
    /// What the packet's fields suggested.
    pub direction: Direction,
    /// Whether netfilter dropped a packet that had no conntrack entry.
    pub is_untracked: bool,
    /// `None` if the kernel's table was too full to tell victims apart.
    pub victim: Option<Victim>,
    /// Unlike the inode of the victim's namespace, it is never used again.
    pub netns_cookie: u32,
    /// Whether that namespace has ended, so that what has its inode now is another.
    pub has_ended: bool,
    /// The index of the victim's interface.
    pub interface: u32,
    pub protocol: Option<Protocol>,
    /// That to which the packet was sent.
    pub port: u16,
    /// Whether that lies outside the range from which the namespace picks ephemeral ports.
    pub port_is_fixed: bool,
    pub peer: Option<IpAddr>,
    pub stacks: Option<Arc<StackPool>>,
}

impl Site {
    /// One for drops that only a counter has seen.
    pub fn counted(reason: &str, victim: &Victim) -> Self {
        Self {
            reason: reason.to_owned(),
            direction: Direction::Rx,
            victim: Some(victim.clone()),
            ..Self::default()
        }
    }

    /// False if the tracepoint misses most drops of its reason.
    pub fn is_traced(&self) -> bool {
        COUNTED.iter().all(|counted| counted.is_traced || counted.reason() != self.reason)
    }

    /// False if its namespace is known to be another than the one with this cookie.
    pub fn may_be_in(&self, netns_cookie: u32) -> bool {
        [0, netns_cookie].contains(&self.netns_cookie)
    }

    /// Of its network namespace; 0 if that is not known.
    pub fn inode(&self) -> u64 {
        self.victim.as_ref().map_or(0, |victim| victim.inode)
    }
}

/// The kinds of IP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    Udp,
    Tcp,
    Sctp,
    Icmp,
    Raw,
}

impl Protocol {
    /// By IP's number for it.
    pub fn numbered(number: i32) -> Option<Self> {
        match number {
            libc::IPPROTO_UDP => Some(Self::Udp),
            libc::IPPROTO_TCP => Some(Self::Tcp),
            libc::IPPROTO_SCTP => Some(Self::Sctp),
            libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6 => Some(Self::Icmp),
            _ => None,
        }
    }

    /// That to whose code a kernel function belongs.
    pub fn of_function(function: &str) -> Option<Self> {
        let starts = [
            ("udp", Self::Udp),
            ("tcp", Self::Tcp),
            ("sctp", Self::Sctp),
            ("ping", Self::Icmp),
            ("raw", Self::Raw),
        ];
        let function = function.trim_start_matches('_');
        starts.into_iter().find_map(|(start, protocol)| function.starts_with(start).then_some(protocol))
    }

    /// The value of the `protocol` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Sctp => "sctp",
            Self::Icmp => "icmp",
            Self::Raw => "raw",
        }
    }
}

/// A socket that listens or has dropped packets.
#[derive(Clone, Debug)]
pub struct SocketCounts {
    /// The socket's own.
    pub inode: u64,
    pub netns_inode: u64,
    pub netns_cookie: u32,
    pub protocol: Protocol,
    pub port: u16,
    pub is_listening: bool,
    /// Whether `bind` was given the port, and did not pick it.
    pub chose_its_port: bool,
    /// It wraps, and has more than losses in it: a filter's drops, and TCP's duplicates.
    pub drops: u32,
    pub owner: Owner,
    /// The address of its file in the kernel.
    pub file: u64,
    /// The processes that hold it, by their ids in the first PID namespace. The owner's comes first.
    pub holders: Vec<u32>,
}

/// The process that holds a socket.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub comm: String,
    pub workload: Arc<Workload>,
    /// Whether it passes the target filters.
    pub is_target: bool,
}

/// One namespace's conntrack table. The counters are sums over the CPUs, and wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConntrackCounts {
    pub entries: u64,
    pub drop: u32,
    pub insert_failed: u32,
    pub invalid: u32,
}

/// The root qdisc of an interface, whose count includes its children's.
#[derive(Clone, Debug)]
pub struct QdiscCounts {
    pub index: u32,
    pub interface: String,
    /// A qdisc that replaces another has a new one, unless it is told which to take.
    pub handle: u32,
    pub drops: u32,
}

/// One CPU's line of `softnet_stat`. Its counters wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SoftnetCounts {
    pub cpu: usize,
    pub processed: u32,
    pub dropped: u32,
    pub squeezed: u32,
}

/// One network namespace.
#[derive(Clone, Debug, Default)]
pub struct NamespaceCounts {
    pub victim: Victim,
    pub links: Vec<Link>,
    /// Here and below, what was not read this time is `None`.
    pub counters: Counters,
    /// Only those that have dropped packets.
    pub qdiscs: Option<Vec<QdiscCounts>>,
    pub conntrack: Option<ConntrackCounts>,
}

/// An interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// 0 outside the host's namespace.
    pub index: u32,
    /// The index of the device that it is enslaved to, or 0.
    pub master: u32,
    pub mtu: u32,
    /// The index of a veth's other end or of the device that it is stacked on, or 0.
    pub peer: u32,
    pub kind: LinkKind,
    /// If its other end is in another namespace, as with the host's side of a pod's veth, the id that
    /// the host has for that namespace; and its inode, if it has been found.
    pub peer_id: Option<i32>,
    pub peer_inode: Option<u64>,
    pub is_up: bool,
    pub has_carrier: bool,
    pub rx: LinkStatistics,
    /// `None` unless it is a NIC with a driver that has a table.
    pub driver: Option<DriverCounts>,
}

/// What an interface is, as far as its counters are concerned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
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
pub struct LinkStatistics {
    pub packets: u64,
    pub dropped: u64,
    /// Packets for an inactive slave, which are traced like those of an unknown protocol.
    pub unhandled: u64,
    pub missed: u64,
    /// The greater of the FIFO and overrun errors, which drivers use for the same thing.
    pub fifo: u64,
    /// All errors, as the driver sums them.
    pub errors: u64,
    /// Length, CRC and frame errors.
    pub damaged: u64,
}
