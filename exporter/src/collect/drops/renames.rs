//! Names the drops for which the kernel gives no reason, or a misleading one, by the function that dropped them.
//!
//! The functions are from the source of Linux 6.1, 6.12 and 7.3. The kernel reports a return address, so
//! where it frees a packet in a tail call, the caller is listed too.

use super::classify::UNSPECIFIED;
use crate::model::text::is_among;

/// What the packet showed, for the reasons that [`depends_on_device`] picks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    /// Its interface is down or has no carrier, as while a pod starts or stops.
    pub is_device_down: bool,
    /// It is multicast, or not IP: most likely an interface's own chatter.
    pub is_not_unicast: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum When {
    Always,
    /// Otherwise the reason is `DEV_READY`.
    DeviceUp,
    /// Otherwise the reason is `NO_FLOOD_TARGET`.
    Unicast,
}

use When::{Always, DeviceUp, Unicast};

/// Frees the parts of a joined buffer, which has been reported already.
const PARTS_OF_A_BUFFER: &str = "skb_release_data";

/// For drops without a reason: the functions, and the name that a later kernel has for it, or else ours.
const BY_FUNCTION: [(&str, When, &str); 31] = [
    (
        "dev_forward_skb2 dev_forward_skb br_dev_queue_push_xmit br_nf_dev_queue_xmit br_nf_ip_fragment",
        DeviceUp,
        "MTU_MISMATCH",
    ),
    ("ip_fragment ip6_fragment ip6_xmit", Always, "PKT_TOO_BIG"),
    ("ip_do_fragment", Always, "FRAGMENTING_FAILED"),
    ("veth_xmit", DeviceUp, "VETH_RING_FULL"),
    ("gro_cells_receive", DeviceUp, "TUNNEL_BACKLOG"),
    ("enqueue_to_backlog flush_backlog", Always, "DEV_READY"),
    ("ip_expire ip6_frag_expire nf_ct_frag6_expire inet_frag_rbtree_purge", Always, "FRAG_REASM_TIMEOUT"),
    ("ip_defrag ip_frag_queue ipv6_frag_rcv ip6_frag_queue", Always, "FRAG_REASM_FAILED"),
    ("fq_codel_dequeue codel_qdisc_dequeue cake_dequeue netem_dequeue", Always, "QDISC_DROP"),
    ("neigh_invalidate ndisc_error_report", Always, "NEIGH_FAILED"),
    ("neigh_blackhole", Always, "NEIGH_DEAD"),
    ("neigh_resolve_output neigh_connected_output", Always, "NEIGH_HH_FILLFAIL"),
    ("inet6_csk_xmit tcp_v6_send_response ipvlan_process_v4_outbound", Always, "IP_OUTNOROUTES"),
    ("vxlan_xmit", Unicast, "NO_TX_TARGET"),
    ("bond_start_xmit bond_do_alb_xmit bond_xmit_broadcast", Always, "NO_TX_TARGET"),
    (
        "vxlan_xmit_one ip_tunnel_xmit ip_md_tunnel_xmit ip6_tnl_start_xmit wg_xmit wg_packet_*",
        Unicast,
        "TUNNEL_TX_FAILED",
    ),
    ("ip_tunnel_rcv", Always, "TUNNEL_RX_FAILED"),
    ("xfrm_output xfrm_output_resume xfrm_output_one", Always, "XFRM_OUTPUT"),
    ("xfrm_input", Always, "XFRM_INPUT"),
    ("ip_vs_nat_xmit* ip_vs_dr_xmit* ip_vs_tunnel_xmit* ip_vs_bypass_xmit*", Always, "IPVS_FORWARD_FAILED"),
    ("skb_do_redirect bpf_redirect", DeviceUp, "BPF_REDIRECT_FAILED"),
    ("validate_xmit_skb udp_queue_rcv_skb udpv6_queue_rcv_skb udp_rcv_segment", Always, "SKB_GSO_SEG"),
    ("udp_recvmsg udpv6_recvmsg first_packet_length udp_read_skb", Always, "UDP_CSUM"),
    ("nf_queue", Always, "NFQUEUE_FULL"),
    ("nf_hook_slow nf_reinject nfqnl_reinject", Always, "NETFILTER_DROP"),
    ("do_xdp_generic netif_receive_generic_xdp veth_xdp_rcv_skb", Always, "XDP"),
    ("netkit_xmit", DeviceUp, "NETKIT_DROP"),
    ("ip_error dst_discard dst_discard_out", Always, "BLACKHOLE_ROUTE"),
    ("packet_rcv tpacket_rcv", Always, "PACKET_SOCK_ERROR"),
    ("raw_rcv_skb rawv6_rcv_skb", Always, "RAW_SOCKET_COPY"),
    ("udp_destruct_common", Always, "SOCKET_CLOSE"),
];

/// For drops with a reason: the reasons, the functions, and the better name; or with none, the same.
const BY_REASON: [(&str, &str, When, Option<&str>); 8] = [
    // A raw socket gets a copy of each packet, as a capture does.
    ("SOCKET_RCVBUFF PROTO_MEM SKB_CSUM", "raw*", Always, Some("RAW_SOCKET_COPY")),
    // A stray segment in a handshake.
    ("TCP_OVERWINDOW", "tcp_v4_rcv tcp_v6_rcv", Always, Some("TCP_INVALID_SEQUENCE")),
    ("XDP", "*", Always, Some("XDP_REDIRECT_FAILED")),
    ("NO_TX_TARGET", "br_*", Always, Some("NO_FLOOD_TARGET")),
    ("NO_TX_TARGET TUNNEL_TXINFO", "*", Unicast, None),
    // An interface without a carrier has a qdisc that drops everything.
    ("QDISC_DROP RECURSION_LIMIT", "*", DeviceUp, None),
    ("CAKE_FLOOD DUALPI2_STEP_DROP", "*", Always, Some("QDISC_DROP")),
    ("QUEUE_PURGE", "wg_packet_purge_staged_packets", Always, Some("TUNNEL_TX_FAILED")),
];

/// Whether [`rename`] looks at the hints for one of the kernel's reasons.
pub fn depends_on_device(reason: &str) -> bool {
    reason == UNSPECIFIED
        || BY_REASON.iter().any(|&(reasons, _, when, _)| when != Always && is_among(reasons, reason))
}

/// The `reason` label of a drop; `None` if it is no drop of its own.
pub fn rename<'a>(reason: &'a str, function: &str, hints: Hints) -> Option<&'a str> {
    let function = function.trim_start_matches('_');
    let found = if reason == UNSPECIFIED {
        BY_FUNCTION
            .iter()
            .find(|(functions, ..)| is_among(functions, function))
            .map(|&(_, when, name)| (when, name))
    } else {
        let found = BY_REASON
            .iter()
            .find(|(reasons, functions, ..)| is_among(reasons, reason) && is_among(functions, function));
        found.map(|&(.., when, name)| (when, name.unwrap_or(reason)))
    };
    (function != PARTS_OF_A_BUFFER).then_some(match found {
        Some((DeviceUp, _)) if hints.is_device_down => "DEV_READY",
        Some((Unicast, _)) if hints.is_not_unicast => "NO_FLOOD_TARGET",
        Some((_, name)) => name,
        None => reason,
    })
}

/// The reasons that [`rename`] may give.
pub fn names() -> impl Iterator<Item = &'static str> {
    BY_FUNCTION.iter().map(|&(.., name)| name).chain(BY_REASON.iter().filter_map(|&(.., name)| name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_is_named_by_its_function_and_by_the_state_of_its_interface() {
        let [plain, down, chatter] = [(false, false), (true, false), (false, true)]
            .map(|(is_device_down, is_not_unicast)| Hints { is_device_down, is_not_unicast });
        for (reason, function, hints, name) in [
            (UNSPECIFIED, "__dev_forward_skb2", plain, Some("MTU_MISMATCH")),
            (UNSPECIFIED, "__dev_forward_skb2", down, Some("DEV_READY")),
            (UNSPECIFIED, "__fq_codel_dequeue", plain, Some("QDISC_DROP")),
            (UNSPECIFIED, "unix_stream_connect", down, Some(UNSPECIFIED)),
            ("QDISC_DROP", "__dev_queue_xmit", plain, Some("QDISC_DROP")),
            ("QDISC_DROP", "kfree_skb_list_reason", down, Some("DEV_READY")),
            ("QDISC_DROP", "skb_release_data", plain, None),
            ("NO_TX_TARGET", "vxlan_xmit", plain, Some("NO_TX_TARGET")),
            ("NO_TX_TARGET", "vxlan_xmit", chatter, Some("NO_FLOOD_TARGET")),
            ("SOCKET_RCVBUFF", "raw_rcv_skb", plain, Some("RAW_SOCKET_COPY")),
            ("SOCKET_RCVBUFF", "udp_queue_rcv_one_skb", down, Some("SOCKET_RCVBUFF")),
        ] {
            assert_eq!(rename(reason, function, hints), name, "{reason} in {function}");
            assert!(depends_on_device(reason) || rename(reason, function, plain) == name, "{reason}");
        }
    }
}
