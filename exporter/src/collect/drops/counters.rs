//! The kernel's own counters of drops, which carry the count where the tracepoint does not.
//!
//! They are parsed here because `procfs` has no `netstat` or `softnet_stat`, and its `snmp` lacks
//! `MemErrors` and is refused whole for one missing column.

use super::reading::{Protocol, Site, SoftnetCounts};
use crate::model::text::is_among;

/// Counters of the kernel's, and the traced drops that they count too.
#[derive(Debug)]
pub struct Counted {
    /// The first is the reason of a drop that only the counters have seen.
    reasons: &'static str,
    /// Without their leading underscores.
    functions: &'static str,
    /// The files in `/proc/net` that hold the counters.
    pub files: &'static [&'static str],
    /// By the names that `nstat` gives them.
    counters: &'static [&'static str],
    /// The protocol, if they are losses at sockets.
    pub socket: Option<Protocol>,
    /// False if the tracepoint misses most of them, as it does a SYN that a full queue turns away.
    pub is_traced: bool,
}

const fn counted(
    reasons: &'static str,
    functions: &'static str,
    files: &'static [&'static str],
    counters: &'static [&'static str],
) -> Counted {
    Counted { reasons, functions, files, counters, socket: None, is_traced: true }
}

const fn at_udp(reason: &'static str, counters: &'static [&'static str]) -> Counted {
    Counted { socket: Some(Protocol::Udp), ..counted(reason, "udp*", SNMP, counters) }
}

const fn at_tcp(reason: &'static str, counters: &'static [&'static str]) -> Counted {
    Counted { socket: Some(Protocol::Tcp), ..counted(reason, "tcp*", NETSTAT, counters) }
}

/// Missing from a kernel without IPv6.
pub const SNMP6: &str = "snmp6";
const SNMP: &[&str] = &["snmp", SNMP6];
pub const NETSTAT: &[&str] = &["netstat"];
const EXTENDED: &[&str] = &["netstat", SNMP6];

/// The counters that each namespace has. No two count the same packet.
pub static COUNTED: [Counted; 18] = [
    at_udp("SOCKET_RCVBUFF", &["UdpRcvbufErrors", "Udp6RcvbufErrors"]),
    counted("NO_SOCKET", "udp*", SNMP, &["UdpNoPorts", "Udp6NoPorts"]),
    at_udp("PROTO_MEM", &["UdpMemErrors", "Udp6MemErrors"]),
    counted("UDP_CSUM", "*", SNMP, &["UdpInCsumErrors", "Udp6InCsumErrors"]),
    counted("TCP_CSUM", "*", SNMP, &["TcpInCsumErrors"]),
    counted("ICMP_CSUM", "*", SNMP, &["IcmpInCsumErrors", "Icmp6InCsumErrors"]),
    counted("IP_INHDR IP_CSUM", "ip_* ip6_* br_*", SNMP, &["IpInHdrErrors", "Ip6InHdrErrors"]),
    counted("IP_INADDRERRORS", "ip_error", SNMP, &["IpInAddrErrors"]),
    counted("IP_NOPROTO", "*", SNMP, &["IpInUnknownProtos", "Ip6InUnknownProtos"]),
    counted(
        "PKT_TOO_BIG FRAGMENTING_FAILED MTU_MISMATCH",
        "ip_* ip6_* br_nf_*",
        SNMP,
        &["IpFragFails", "Ip6FragFails"],
    ),
    counted("IP_INNOROUTES", "*", EXTENDED, &["IpExtInNoRoutes", "Ip6InNoRoutes"]),
    counted(
        "PKT_TOO_SMALL",
        "ip_rcv* ip6_rcv* br_*",
        EXTENDED,
        &["IpExtInTruncatedPkts", "Ip6InTruncatedPkts"],
    ),
    counted("IP_RPFILTER", "ip_rcv*", NETSTAT, &["TcpExtIPReversePathFilter"]),
    at_tcp("PROTO_MEM", &["TcpExtTCPRcvQDrop", "TcpExtTCPOFODrop"]),
    at_tcp("SOCKET_BACKLOG", &["TcpExtTCPBacklogDrop"]),
    at_tcp("TCP_ZEROWINDOW", &["TcpExtTCPZeroWindowDrop"]),
    Counted { is_traced: false, ..at_tcp("TCP_LISTEN_OVERFLOW", &["TcpExtListenOverflows"]) },
    Counted { is_traced: false, ..at_tcp("TCP_SYN_QUEUE_FULL", &["TcpExtTCPReqQFullDrop"]) },
];

/// The drops of `softnet_stat`, which are the whole machine's.
pub static BACKLOG: Counted = counted("CPU_BACKLOG", "*", &[], &[]);
/// The drops of an interface's qdisc.
pub static QDISC: Counted =
    counted("QDISC_DROP QDISC_DROP_* QDISC_OVERLIMIT QDISC_CONGESTED FQ_*", "*", &[], &[]);

/// A namespace's buffers for each of [`COUNTED`] that was read.
pub type Counters = [Option<u64>; COUNTED.len()];

impl Counted {
    /// That of a drop which only the counters have seen.
    pub fn reason(&self) -> &'static str {
        self.reasons.split(' ').next().unwrap_or_default()
    }

    /// Whether they count a site's drops.
    pub fn covers(&self, site: &Site) -> bool {
        is_among(self.reasons, &site.reason)
            && is_among(self.functions, site.function.trim_start_matches('_'))
    }

    /// Whether the sockets' own counts can tell whose its drops were. A TCP connection's has duplicates in it.
    pub fn is_in_socket_counts(&self) -> bool {
        self.socket == Some(Protocol::Udp) || !self.is_traced
    }

    /// What one of its files adds to it.
    pub fn total_in(&self, text: &str) -> u64 {
        self.counters.iter().filter_map(|name| counter(text, name)).sum()
    }
}

/// `snmp6` has a counter to a line; the other files have a line of names and a line of values, both
/// after `Group:`.
pub fn counter(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        let mut words = line.split_ascii_whitespace();
        let first = words.next().unwrap_or_default();
        if first == name {
            return words.next()?.parse().ok();
        }
        if let Some(group) = first.strip_suffix(':') {
            let values = lines.next()?.split_ascii_whitespace().skip(1);
            if let Some(wanted) = name.strip_prefix(group)
                && let Some((_, value)) = words.zip(values).find(|(own, _)| *own == wanted)
            {
                return value.parse().ok();
            }
        }
    }
    None
}

/// The lines of `softnet_stat`; `None` if one lacks its CPU, as before Linux 5.10.
pub fn parse_softnet(text: &str) -> Option<Vec<SoftnetCounts>> {
    let row = |line: &str| {
        let mut columns = line.split(' ');
        let mut after = |skipped| u32::from_str_radix(columns.nth(skipped)?, 16).ok();
        // Offline CPUs have no line, so a line's position does not tell its CPU; its 13th column does.
        Some(SoftnetCounts {
            processed: after(0)?,
            dropped: after(0)?,
            squeezed: after(0)?,
            cpu: after(9)? as usize,
        })
    };
    text.lines().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Host;

    #[test]
    fn udp_counters_of_both_families_add_up_and_leave_out_udp_lite() {
        let text = "UdpLite: NoPorts RcvbufErrors\nUdpLite: 100 200\nUdp: NoPorts RcvbufErrors\nUdp: 3 40\n\
                    Udp6NoPorts   \t5\nUdp6RcvbufErrors \t2\n";
        assert_eq!((COUNTED[0].total_in(text), COUNTED[1].total_in(text)), (42, 8));
    }

    #[test]
    fn every_counter_is_one_that_this_kernel_has() {
        let read =
            |file| std::fs::read_to_string(Host::own().proc(format!("net/{file}"))).unwrap_or_default();
        for counted in &COUNTED {
            let text: String = counted.files.iter().map(read).collect();
            for name in counted.counters.iter().filter(|name| !name.contains('6')) {
                assert!(counter(&text, name).is_some(), "{name}");
            }
        }
    }
}
