//! The kernel's own counters of drops, which stand in for the reasons that it does not trace.
//!
//! They are parsed here because `procfs` has no `netstat` or `softnet_stat`, and its `snmp` lacks
//! `MemErrors` and is refused whole for one missing column.

use super::reading::{LISTEN_OVERFLOW, SoftnetCounts};

/// A drop reason, and the counters in `/proc/net` that add up to it.
pub struct Counted {
    pub reason: &'static str,
    /// The files that hold its counters.
    pub files: &'static [&'static str],
    /// By the names that `nstat` gives them.
    counters: &'static [&'static str],
}

const fn counted(
    reason: &'static str,
    files: &'static [&'static str],
    counters: &'static [&'static str],
) -> Counted {
    Counted { reason, files, counters }
}

/// Missing from a kernel without IPv6.
pub const SNMP6: &str = "snmp6";
const SNMP: &[&str] = &["snmp", SNMP6];
const NETSTAT: &[&str] = &["netstat"];

/// The counters that each namespace has. No two count the same packet.
pub const COUNTED: [Counted; 11] = [
    counted("SOCKET_RCVBUFF", SNMP, &["UdpRcvbufErrors", "Udp6RcvbufErrors"]),
    counted("NO_SOCKET", SNMP, &["UdpNoPorts", "Udp6NoPorts"]),
    counted("UDP_CSUM", SNMP, &["UdpInCsumErrors", "Udp6InCsumErrors"]),
    counted("TCP_CSUM", SNMP, &["TcpInCsumErrors"]),
    counted("IP_INHDR", SNMP, &["IpInHdrErrors", "Ip6InHdrErrors"]),
    counted(
        "PROTO_MEM",
        &["snmp", SNMP6, "netstat"],
        &["UdpMemErrors", "Udp6MemErrors", "TcpExtTCPRcvQDrop"],
    ),
    counted("SOCKET_BACKLOG", NETSTAT, &["TcpExtTCPBacklogDrop"]),
    counted("TCP_ZEROWINDOW", NETSTAT, &["TcpExtTCPZeroWindowDrop"]),
    counted("TCP_OFO_DROP", NETSTAT, &["TcpExtTCPOFODrop"]),
    counted("IP_RPFILTER", NETSTAT, &["TcpExtIPReversePathFilter"]),
    counted(LISTEN_OVERFLOW, NETSTAT, &["TcpExtListenOverflows"]),
];

/// A namespace's packets for each of [`COUNTED`].
pub type Counters = [u64; COUNTED.len()];

impl Counted {
    /// What one of its files adds to it.
    pub fn total_in(&self, text: &str) -> u64 {
        self.counters.iter().filter_map(|name| counter(text, name)).sum()
    }
}

/// `snmp6` has a counter to a line; the other files have a line of names and a line of values, both
/// after `Group:`.
fn counter(text: &str, name: &str) -> Option<u64> {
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
        Some(SoftnetCounts { dropped: after(1)?, squeezed: after(0)?, cpu: after(9)? as usize })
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
