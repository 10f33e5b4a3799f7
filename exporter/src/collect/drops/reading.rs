//! What the kernel says of its packets at one moment: plain data, with every count cumulative.

use std::{collections::BTreeSet, sync::Arc};

use super::{classify::Direction, counters::Counters, location::DropLocation};

/// The tracepoint misses a SYN that a full accept queue turns away, so this reason is never traced.
pub const LISTEN_OVERFLOW: &str = "TCP_LISTEN_OVERFLOW";
/// Counted in `softnet_stat`, for the whole machine.
pub const BACKLOG: &str = "CPU_BACKLOG";

/// Every source of drops, read together.
#[derive(Clone, Debug, Default)]
pub struct NetworkReading {
    /// By the monotonic clock.
    pub time: u64,
    /// `None` while drops come from counters alone.
    pub traced: Option<TracedCounts>,
    /// One for each CPU that is online.
    pub softnet: Vec<SoftnetCounts>,
    /// The host's among them.
    pub namespaces: Vec<NamespaceCounts>,
    /// The host's interfaces by which packets enter the node.
    pub uplinks: Vec<String>,
}

/// What the program on `kfree_skb` has counted.
#[derive(Clone, Debug, Default)]
pub struct TracedCounts {
    /// When the program was loaded. Another program counts from zero.
    pub loaded: u64,
    /// The reasons that this kernel gives.
    pub reasons: Arc<BTreeSet<String>>,
    /// The share of drops that it sees now. Below 1 the packets are estimates.
    pub coverage: f64,
    pub sites: Vec<SiteCount>,
    /// Packets for which the kernel's table had no slot.
    pub table_full: u64,
    /// Drops that interrupted the program itself.
    pub nested: u64,
}

/// The packets dropped at one site.
#[derive(Clone, Debug)]
pub struct SiteCount {
    /// A program never gives the same number to two sites.
    pub id: u64,
    pub site: Arc<Site>,
    pub packets: f64,
}

/// One reason, at one place in the kernel's code, for one victim.
#[derive(Clone, Debug)]
pub struct Site {
    pub reason: String,
    pub function: String,
    /// What the packet's fields suggested.
    pub direction: Direction,
    /// `None` if the kernel's table was too full to tell victims apart.
    pub location: Option<DropLocation>,
}

/// One CPU's line of `softnet_stat`. Its counters wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SoftnetCounts {
    pub cpu: usize,
    pub dropped: u32,
    pub squeezed: u32,
}

/// One network namespace.
#[derive(Clone, Debug)]
pub struct NamespaceCounts {
    /// The kernel gives it to another namespace once this one has ended.
    pub inode: u64,
    pub location: DropLocation,
    pub links: Vec<Link>,
    /// `None` if they were not read this time. Those of traced reasons mean nothing.
    pub counters: Option<Counters>,
}

/// An interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// 0 outside the host's namespace.
    pub index: u32,
    /// The index of the device that it is enslaved to, or 0.
    pub master: u32,
    pub kind: LinkKind,
    /// Whether its other end is in another namespace, as with the host's side of a pod's veth.
    pub leads_elsewhere: bool,
    pub is_up: bool,
    pub rx: LinkStatistics,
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
    pub missed: u64,
    /// The greater of the FIFO and overrun errors, which drivers use for the same thing.
    pub fifo: u64,
    /// All errors, as the driver sums them.
    pub errors: u64,
    /// Length, CRC and frame errors.
    pub damaged: u64,
}

/// Whether the tracepoint counts the drops of `reason`, so that the kernel's counter must not.
pub fn is_traced(traced: Option<&TracedCounts>, reason: &str) -> bool {
    reason != LISTEN_OVERFLOW && traced.is_some_and(|traced| traced.reasons.contains(reason))
}
