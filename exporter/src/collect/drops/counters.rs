//! The kernel's own counters of drops, which stand in for the reasons that it does not trace.

use std::{collections::BTreeMap, fs};

/// A drop reason, and the counters in `/proc/net` that add up to it.
pub struct Counted {
    pub reason: &'static str,
    /// The files that hold its counters.
    pub files: &'static [&'static str],
    counters: &'static [&'static str],
}

const fn counted(
    reason: &'static str,
    files: &'static [&'static str],
    counters: &'static [&'static str],
) -> Counted {
    Counted { reason, files, counters }
}

/// The tracepoint misses a SYN that a full accept queue turns away, so this one is always counted.
pub const LISTEN_OVERFLOW: &str = "TCP_LISTEN_OVERFLOW";
/// Counted in `softnet_stat`, for the whole machine.
pub const BACKLOG: &str = "CPU_BACKLOG";

const SNMP: &[&str] = &["snmp", "snmp6"];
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
        &["snmp", "snmp6", "netstat"],
        &["UdpMemErrors", "Udp6MemErrors", "TcpExtTCPRcvQDrop"],
    ),
    counted("SOCKET_BACKLOG", NETSTAT, &["TcpExtTCPBacklogDrop"]),
    counted("TCP_ZEROWINDOW", NETSTAT, &["TcpExtTCPZeroWindowDrop"]),
    counted("TCP_OFO_DROP", NETSTAT, &["TcpExtTCPOFODrop"]),
    counted("IP_RPFILTER", NETSTAT, &["TcpExtIPReversePathFilter"]),
    counted(LISTEN_OVERFLOW, NETSTAT, &["TcpExtListenOverflows"]),
];

impl Counted {
    /// Its value, given the text of its files.
    pub fn total(&self, text: &str) -> u64 {
        self.counters.iter().filter_map(|name| counter(text, name)).sum()
    }
}

/// A counter by the name that `nstat` gives it. `snmp6` has one to a line; the other files have a
/// line of names and a line of values, both after `Group:`.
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

/// Backlog drops and squeezes, from `/proc/net/softnet_stat`, since this was made.
#[derive(Debug, Default)]
pub struct Softnet {
    last: BTreeMap<usize, [u32; 2]>,
    /// By CPU: how often NET_RX ran out of budget with work left.
    pub squeezes: BTreeMap<usize, u64>,
}

impl Softnet {
    /// Reads the file, and returns the backlog drops since the last time.
    pub fn read(&mut self) -> u64 {
        self.advance(&fs::read_to_string("/proc/net/softnet_stat").unwrap_or_default())
    }

    fn advance(&mut self, text: &str) -> u64 {
        let mut all_dropped = 0;
        for line in text.lines() {
            let row: Vec<u32> = line.split(' ').filter_map(|hex| u32::from_str_radix(hex, 16).ok()).collect();
            // Offline CPUs have no line, so a line's position does not tell its CPU.
            let (Some(&[_, dropped, squeezed]), Some(&cpu)) = (row.first_chunk(), row.get(12)) else {
                continue;
            };
            let last = self.last.insert(cpu as usize, [dropped, squeezed]).unwrap_or([dropped, squeezed]);
            all_dropped += u64::from(dropped.wrapping_sub(last[0]));
            *self.squeezes.entry(cpu as usize).or_default() += u64::from(squeezed.wrapping_sub(last[1]));
        }
        all_dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn udp_counters_of_both_families_add_up_and_leave_out_udp_lite() {
        let text = "UdpLite: NoPorts RcvbufErrors\nUdpLite: 100 200\nUdp: NoPorts RcvbufErrors\nUdp: 3 40\n\
                    Udp6NoPorts   \t5\nUdp6RcvbufErrors \t2\n";
        assert_eq!((COUNTED[0].total(text), COUNTED[1].total(text)), (42, 8));
    }

    #[test]
    fn every_counter_is_one_that_this_kernel_has() {
        for counted in &COUNTED {
            let read = |file| fs::read_to_string(format!("/proc/net/{file}")).unwrap_or_default();
            let text: String = counted.files.iter().map(read).collect();
            for name in counted.counters.iter().filter(|name| !name.contains('6')) {
                assert!(counter(&text, name).is_some(), "{name}");
            }
        }
    }

    #[test]
    fn softnet_counts_survive_a_wrap_and_an_offline_cpu() {
        let line = |dropped: u32, squeezed: u32| format!("0 {dropped:x} {squeezed:x} 0 0 0 0 0 0 0 0 0 5\n");
        let mut softnet = Softnet::default();
        assert_eq!(softnet.advance(&line(u32::MAX - 1, 7)), 0);
        assert_eq!(softnet.advance(&line(8, 10)), 10);
        assert_eq!(softnet.squeezes, BTreeMap::from([(5, 3)]));
    }
}
