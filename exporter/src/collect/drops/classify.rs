//! What a drop reason means: its direction, its stage and its class.

use std::collections::BTreeMap;

use crate::{
    config::drops::Class::{self, Benign, Loss, Policy},
    model::{Labels, text::is_among},
};

/// The reason of a drop for which the kernel gives none.
pub const UNSPECIFIED: &str = "NOT_SPECIFIED";
/// The kernel gives this for a rule's verdict, and for conntrack's failures too.
pub const NETFILTER: &str = "NETFILTER_DROP";

const RX: Option<Direction> = Some(Direction::Rx);
const TX: Option<Direction> = Some(Direction::Tx);

/// Which way a packet was going.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Rx,
    Tx,
    #[default]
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

/// The first group that names a reason holds. docs/drop-reasons.md lists the same classes.
const GROUPS: [Group; 16] = [
    (Loss, "nic", TX, "NIC_ALLOWANCE_BW_OUT NIC_ALLOWANCE_LINKLOCAL"),
    (Loss, "nic", RX, "NIC_*"),
    (
        Loss,
        "backlog",
        RX,
        "CPU_BACKLOG MACVLAN_BROADCAST_BACKLOG IPVLAN_MULTICAST_BACKLOG VETH_RING_FULL TUNNEL_BACKLOG",
    ),
    (
        Loss,
        "socket",
        RX,
        "SOCKET_RCVBUFF SOCKET_BACKLOG PROTO_MEM PFMEMALLOC TCP_LISTEN_OVERFLOW TCP_SYN_QUEUE_FULL TCP_ZEROWINDOW \
         TCP_OVERWINDOW TCP_INVALID_END_SEQUENCE TCP_OFO_QUEUE_PRUNE",
    ),
    (
        Loss,
        "stack",
        RX,
        "TCP_CSUM UDP_CSUM IP_CSUM ICMP_CSUM IP_INHDR PKT_TOO_SMALL FRAG_* IP_INNOROUTES IP_TUNNEL_ECN \
         TUNNEL_RX_FAILED XFRM_INPUT XDP_REDIRECT_FAILED SKB_RX_HEADROOM",
    ),
    (
        Loss,
        "stack",
        TX,
        "QDISC_* FQ_* NEIGH_* MTU_MISMATCH FRAGMENTING_FAILED IP_OUTNOROUTES NO_TX_TARGET TUNNEL_TXINFO \
         TUNNEL_TX_FAILED XFRM_OUTPUT PSP_OUTPUT SKB_BAD_GSO",
    ),
    (
        Loss,
        "stack",
        None,
        "CONNTRACK_* PKT_TOO_BIG FULL_RING NFQUEUE_FULL IPVS_FORWARD_FAILED BPF_REDIRECT_FAILED",
    ),
    (Policy, "socket", RX, "SOCKET_FILTER TCP_MD5* TCP_AO* TCP_AUTH_HDR TCP_MINTTL PSP_INPUT"),
    (Policy, "stack", RX, "TC_INGRESS XDP IP_RPFILTER BRIDGE_INGRESS_STP_STATE IPV6_TOO_MANY_EXTHDRS"),
    (Policy, "stack", TX, "TC_EGRESS BPF_CGROUP_EGRESS TAP_FILTER TAP_TXFILTER NETKIT_DROP"),
    (
        Policy,
        "stack",
        None,
        "NETFILTER_DROP XFRM_POLICY SECURITY_HOOK ARP_PVLAN_DISABLE BLACKHOLE_ROUTE OVS_DROP_LAST_ACTION \
         OVS_DROP_EXPLICIT* OVS_DROP_METER",
    ),
    (Benign, "socket", RX, "TCP_*"),
    (Benign, "socket", None, "SOCKET_CLOSE UNIX_* PACKET_SOCK_ERROR RAW_SOCKET_COPY"),
    (
        Benign,
        "stack",
        RX,
        "NO_SOCKET OTHERHOST UNHANDLED_PROTO IP_NOPROTO INVALID_PROTO UNICAST_IN_L2_MULTICAST DUP_FRAG \
         IP_INADDRERRORS IP_LOCAL_SOURCE IP_INVALID_* IP_LOCALNET IPV6_NDISC_* IPV6_BAD_EXTHDR MAC_* LOCAL_MAC \
         VXLAN_ENTRY_EXISTS VXLAN_INVALID_HDR RX_DROP_* CAN*",
    ),
    (Benign, "stack", None, "IPV6DISABLED QUEUE_PURGE DEV_READY NO_FLOOD_TARGET"),
    (Benign, "stack", None, "NOT_SPECIFIED SKB_CONSUMED SKB_NOT_DROPPED_YET"),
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

impl Cause {
    /// Classifies a drop. `seen` is what the packet's fields suggested. A reason that is not known
    /// here counts as a loss.
    pub fn new(reason: &str, function: &str, seen: Direction, overrides: &Classes) -> Self {
        let function = if reason == UNSPECIFIED { function } else { "" };
        let group = GROUPS.into_iter().find(|(.., reasons)| is_among(reasons, reason));
        let (class, stage, direction, _) = group.unwrap_or((Loss, "stack", None, ""));
        Self {
            reason: reason.to_owned(),
            function: function.to_owned(),
            direction: direction.unwrap_or(seen),
            stage,
            class: overrides.get(reason).copied().unwrap_or(class),
        }
    }

    pub fn is_socket_loss(&self) -> bool {
        (self.class, self.stage) == (Loss, "socket")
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
    fn only_a_drop_without_a_reason_is_labelled_with_its_function() {
        let of = |reason| Cause::new(reason, "unix_stream_connect", Direction::Rx, &BTreeMap::new());
        assert_eq!(
            [UNSPECIFIED, "SOCKET_CLOSE"].map(|reason| of(reason).function),
            ["unix_stream_connect", ""]
        );
        assert_eq!(of(UNSPECIFIED).class, Benign);
    }

    #[test]
    fn the_manual_gives_each_reason_its_class() {
        let manual = include_str!("../../../../docs/drop-reasons.md");
        for (class, .., names) in GROUPS {
            let start = format!("| `{}` |", class.name());
            let row = manual.lines().find(|line| line.starts_with(&start)).expect("a row for the class");
            for name in names.split(' ') {
                assert!(row.contains(&format!("`{name}`")), "{name} is not listed as {}", class.name());
            }
        }
    }
}
