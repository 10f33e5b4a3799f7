//! What a drop reason means: its direction, its stage and its class.

use std::collections::BTreeMap;

use crate::{
    config::drops::Class::{self, Benign, Loss, Policy},
    model::Labels,
};

/// The reason of a drop for which the kernel gives none.
const UNSPECIFIED: &str = "NOT_SPECIFIED";

const RX: Option<Direction> = Some(Direction::Rx);
const TX: Option<Direction> = Some(Direction::Tx);

/// Which way a packet was going.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Rx,
    Tx,
    Unknown,
}

impl Direction {
    /// The value of the `direction` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rx => "rx",
            Self::Tx => "tx",
            Self::Unknown => "unknown",
        }
    }
}

/// The configured classes that replace the default ones, by reason.
pub type Classes = BTreeMap<String, Class>;

/// Reasons that are alike. A `*` stands for any rest. With no direction, the packet's fields decide.
type Group = (Class, &'static str, Option<Direction>, &'static str);

/// The first group that names a reason holds. docs/drops.md lists the same classes.
const GROUPS: [Group; 14] = [
    (Loss, "nic", RX, "NIC_*"),
    (Loss, "backlog", RX, "CPU_BACKLOG MACVLAN_BROADCAST_BACKLOG IPVLAN_MULTICAST_BACKLOG"),
    (
        Loss,
        "socket",
        RX,
        "SOCKET_RCVBUFF SOCKET_BACKLOG PROTO_MEM PFMEMALLOC PACKET_SOCK_ERROR TCP_LISTEN_OVERFLOW \
         TCP_ZEROWINDOW TCP_OFO_DROP TCP_OFO_QUEUE_PRUNE",
    ),
    (Loss, "stack", RX, "TCP_CSUM UDP_CSUM IP_CSUM ICMP_CSUM IP_INHDR PKT_TOO_SMALL FRAG_* IP_INNOROUTES"),
    (Loss, "stack", TX, "QDISC_* NEIGH_* IP_OUTNOROUTES FULL_RING NO_TX_TARGET"),
    (Policy, "socket", RX, "SOCKET_FILTER TCP_MD5* TCP_AO* TCP_AUTH_HDR TCP_MINTTL"),
    (Policy, "stack", RX, "TC_INGRESS XDP IP_RPFILTER BRIDGE_INGRESS_STP_STATE"),
    (Policy, "stack", TX, "TC_EGRESS BPF_CGROUP_EGRESS TAP_FILTER TAP_TXFILTER"),
    (
        Policy,
        "stack",
        None,
        "NETFILTER_DROP XFRM_POLICY SECURITY_HOOK ARP_PVLAN_DISABLE OVS_DROP_LAST_ACTION OVS_DROP_EXPLICIT* \
         OVS_DROP_METER",
    ),
    (Benign, "socket", RX, "TCP_*"),
    (Benign, "socket", None, "SOCKET_CLOSE UNIX_*"),
    (
        Benign,
        "stack",
        RX,
        "NO_SOCKET OTHERHOST UNHANDLED_PROTO IP_NOPROTO INVALID_PROTO UNICAST_IN_L2_MULTICAST DUP_FRAG \
         IP_INADDRERRORS IP_LOCAL_SOURCE IP_INVALID_* IP_LOCALNET IPV6_NDISC_* MAC_* LOCAL_MAC \
         VXLAN_ENTRY_EXISTS RX_DROP_*",
    ),
    (Benign, "stack", None, "IPV6DISABLED PKT_TOO_BIG QUEUE_PURGE DEV_READY"),
    (Benign, "stack", None, "NOT_SPECIFIED SKB_CONSUMED SKB_NOT_DROPPED_YET"),
];

/// Functions that give no reason on some kernels, and whose drops are not ordinary frees.
const FUNCTIONS: [Group; 3] = [
    (Loss, "socket", RX, "raw_rcv_skb rawv6_rcv_skb"),
    (Loss, "stack", RX, "gro_cells_receive"),
    (Policy, "stack", None, "nf_hook_slow nf_queue nfqnl_*"),
];

/// A kind of drop, as the metric's labels tell it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub reason: String,
    /// The function that dropped the packet, if the kernel gave no reason; else empty.
    pub function: String,
    pub direction: Direction,
    pub stage: &'static str,
    pub class: Class,
}

/// Whether `name` is `pattern`, or starts with what comes before its final `*`.
pub fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
}

fn find(groups: &[Group], name: &str) -> Option<Group> {
    groups.iter().copied().find(|(.., names)| names.split(' ').any(|pattern| matches(pattern, name)))
}

impl Cause {
    /// Classifies a drop. `seen` is what the packet's fields suggested. A reason that is not known
    /// here counts as a loss.
    pub fn new(reason: &str, function: &str, seen: Direction, overrides: &Classes) -> Self {
        let function = if reason == UNSPECIFIED { function } else { "" };
        let group = find(&FUNCTIONS, function).or_else(|| find(&GROUPS, reason));
        let (class, stage, direction, _) = group.unwrap_or((Loss, "stack", None, ""));
        Self {
            reason: reason.to_owned(),
            function: function.to_owned(),
            direction: direction.unwrap_or(seen),
            stage,
            class: overrides.get(reason).copied().unwrap_or(class),
        }
    }

    /// The labels of a series, but for its location.
    pub fn labels(&self) -> Labels {
        Labels::from([
            ("reason", self.reason.as_str()),
            ("function", &self.function),
            ("direction", self.direction.name()),
            ("stage", self.stage),
            ("class", self.class.name()),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_overrules_a_packet_that_looks_sent() {
        let cause = Cause::new("CPU_BACKLOG", "enqueue_to_backlog", Direction::Tx, &BTreeMap::new());
        assert_eq!((cause.direction, cause.stage, cause.class), (Direction::Rx, "backlog", Loss));
    }

    #[test]
    fn an_unknown_reason_is_kept_as_a_loss() {
        let cause = Cause::new("FROM_A_LATER_KERNEL", "f", Direction::Rx, &BTreeMap::new());
        assert_eq!((cause.reason.as_str(), cause.class), ("FROM_A_LATER_KERNEL", Loss));
    }

    #[test]
    fn a_drop_without_a_reason_goes_by_its_function() {
        let of = |function| Cause::new(UNSPECIFIED, function, Direction::Rx, &BTreeMap::new());
        assert_eq!(of("unix_stream_connect").labels().get("function"), "unix_stream_connect");
        assert_eq!((of("unix_stream_connect").class, of("gro_cells_receive").class), (Benign, Loss));
    }

    #[test]
    fn the_manual_gives_each_reason_its_class() {
        let manual = include_str!("../../../../docs/drops.md");
        for (class, .., names) in GROUPS.iter().chain(&FUNCTIONS) {
            let start = format!("| `{}` |", class.name());
            let row = manual.lines().find(|line| line.starts_with(&start)).expect("a row for the class");
            for name in names.split(' ') {
                assert!(row.contains(&format!("`{name}`")), "{name} is not listed as {}", class.name());
            }
        }
    }
}
