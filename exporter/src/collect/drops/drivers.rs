//! Where each NIC driver counts the packets that it lost, from the source of Linux 6.1, 6.12 and 7.3.
//!
//! A formula adds and subtracts terms:
//! - `link.NAME` is a field of [`super::reading::LinkStatistics`]. `link.unexplained` is what neither
//!   `missed` nor `fifo` explains of `errors`, or `damaged` if that is more.
//! - `kernel` is what the kernel itself has added to `link.dropped`.
//! - Any other is a statistic of `ethtool -S` without its indentation, summed over the queues. A `*` stands
//!   for a queue's number. One that a device lacks is 0, which lets a formula serve several versions.
//! - A term that ends in `?` is subtracted only while `link.dropped` is large enough to include it.

use std::collections::BTreeMap;

pub const MISSED: &str = "NIC_MISSED";
pub const FIFO: &str = "NIC_FIFO";
pub const ERRORS: &str = "NIC_ERRORS";
pub const DROPPED: &str = "NIC_DROPPED";
const XDP: &str = "XDP";

/// How one reason is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub reason: &'static str,
    formula: &'static str,
    /// Whether the packets were offered to the interface, and are missing from its `packets`.
    pub adds_to_offered: bool,
}

const fn lost(reason: &'static str, formula: &'static str) -> Rule {
    Rule { reason, formula, adds_to_offered: true }
}

/// For packets that were counted as received, or that may only have been delayed.
const fn also(reason: &'static str, formula: &'static str) -> Rule {
    Rule { reason, formula, adds_to_offered: false }
}

/// The rules of the drivers with these names, as `ethtool -i` shows them.
#[derive(Debug, PartialEq, Eq)]
pub struct Driver {
    pub names: &'static [&'static str],
    pub rules: &'static [Rule],
}

/// Some drivers count a missed packet as a FIFO error as well, and either among all errors.
pub const ANY_OTHER: Driver = Driver {
    names: &[],
    rules: &[
        lost(MISSED, "link.missed"),
        lost(FIFO, "link.fifo - link.missed"),
        lost(ERRORS, "link.unexplained"),
        lost(DROPPED, "link.dropped - kernel"),
    ],
};

pub const DRIVERS: [Driver; 16] = [
    // The host drops or queues out of the guest's sight when the ring is full.
    Driver {
        names: &["virtio_net"],
        rules: &[
            lost(ERRORS, "link.damaged"),
            also(
                DROPPED,
                "rx_queue_*_drops + rx*_drops - rx_queue_*_xdp_drops - rx*_xdp_drops - link.damaged",
            ),
            also(XDP, "rx_queue_*_xdp_drops + rx*_xdp_drops"),
        ],
    },
    // A full ring is in one of two link statistics, by the device's model. Only some versions add XDP's drops.
    Driver {
        names: &["ena"],
        rules: &[
            lost(MISSED, "link.fifo + link.dropped - kernel - queue_*_rx_xdp_drop?"),
            lost(DROPPED, "queue_*_rx_skb_alloc_fail"),
            also(XDP, "queue_*_rx_xdp_drop + queue_*_rx_xdp_aborted + queue_*_rx_xdp_invalid"),
            also("NIC_ALLOWANCE_BW_IN", "bw_in_allowance_exceeded"),
            also("NIC_ALLOWANCE_BW_OUT", "bw_out_allowance_exceeded"),
            also("NIC_ALLOWANCE_PPS", "pps_allowance_exceeded"),
            also("NIC_ALLOWANCE_CONNTRACK", "conntrack_allowance_exceeded"),
            also("NIC_ALLOWANCE_LINKLOCAL", "linklocal_allowance_exceeded"),
        ],
    },
    // `rx_queue_drop_cnt` is not documented, and may be the total of the device's other three counters.
    Driver {
        names: &["gve"],
        rules: &[
            lost(MISSED, "rx_no_buffers_posted[*]"),
            lost(
                ERRORS,
                "rx_drops_packet_over_mru[*] + rx_drops_invalid_checksum[*] + rx_desc_err_dropped_pkt",
            ),
            lost(DROPPED, "rx_skb_alloc_fail"),
            lost(
                DROPPED,
                "rx_queue_drop_cnt[*] - rx_no_buffers_posted[*] - rx_drops_packet_over_mru[*] \
                 - rx_drops_invalid_checksum[*]",
            ),
            also(XDP, "rx_xdp_drop[*] + rx_xdp_aborted[*]"),
        ],
    },
    // A damaged frame can be in both the device's count and the driver's.
    Driver {
        names: &["vmxnet3"],
        rules: &[
            lost(MISSED, "pkts rx OOB"),
            lost(ERRORS, "pkts rx err"),
            also(ERRORS, "err - pkts rx err"),
            also(DROPPED, "drv dropped rx total - err"),
            also(XDP, "xdp drops + xdp aborted"),
        ],
    },
    // Its link statistics are refreshed in part only when somebody reads these.
    Driver {
        names: &["mlx5_core"],
        rules: &[
            lost(MISSED, "rx_out_of_buffer"),
            lost(FIFO, "rx_discards_phy"),
            lost(
                ERRORS,
                "rx_crc_errors_phy + rx_in_range_len_errors_phy + rx_out_of_range_len_phy + rx_oversize_pkts_phy \
                 + rx_oversize_pkts_buffer",
            ),
            lost(DROPPED, "rx_oversize_pkts_sw_drop + rx_xsk_oversize_pkts_sw_drop"),
            lost(DROPPED, "rx_wqe_err + rx_xsk_wqe_err - rx_oversize_pkts_buffer"),
            lost(XDP, "rx_xdp_drop + rx_xsk_xdp_drop"),
        ],
    },
    Driver {
        names: &["mlx4_en"],
        rules: &[
            lost(MISSED, "rx_dropped"),
            lost(FIFO, "rx_fifo_errors"),
            lost(ERRORS, "rx_errors"),
            lost(XDP, "rx_xdp_drop"),
        ],
    },
    // On Intel's NICs a "missed" packet found the port's FIFO full. No Intel driver counts XDP's drops.
    Driver {
        names: &["ixgbe"],
        rules: &[
            lost(MISSED, "rx_no_dma_resources"),
            lost(FIFO, "rx_missed_errors"),
            lost(ERRORS, "rx_errors"),
        ],
    },
    Driver {
        names: &["igb", "igc"],
        rules: &[
            lost(MISSED, "link.fifo - link.missed"),
            lost(FIFO, "link.missed"),
            lost(ERRORS, "link.errors"),
        ],
    },
    Driver {
        names: &["i40e"],
        rules: &[
            lost(MISSED, "rx_missed_errors"),
            lost(FIFO, "port.rx_discards + port.rx_dropped"),
            lost(ERRORS, "link.errors"),
            lost(ERRORS, "link.damaged - link.errors"),
            lost(DROPPED, "rx_dropped"),
        ],
    },
    Driver {
        names: &["ice"],
        rules: &[lost(MISSED, "rx_dropped"), lost(FIFO, "rx_dropped.nic"), lost(ERRORS, "link.errors")],
    },
    Driver { names: &["iavf"], rules: &[lost(MISSED, "rx_discards")] },
    Driver {
        names: &["bnxt_en"],
        rules: &[
            lost(MISSED, "link.missed"),
            lost(FIFO, "rx_discard_packets_cos*"),
            lost(ERRORS, "link.errors + link.damaged"),
            also(DROPPED, "[*]: rx_buf_errors"),
            also(DROPPED, "link.dropped - kernel"),
        ],
    },
    Driver {
        names: &["hv_netvsc"],
        rules: &[lost(DROPPED, "rx_no_memory"), lost(XDP, "rx_queue_*_xdp_drop")],
    },
    Driver {
        names: &["mana"],
        rules: &[
            lost(MISSED, "hc_rx_discards_no_wqe"),
            lost(DROPPED, "link.dropped - kernel - rx_*_xdp_drop"),
            lost(XDP, "rx_*_xdp_drop"),
        ],
    },
    Driver { names: &["idpf"], rules: &[lost(MISSED, "link.dropped - kernel"), lost(ERRORS, "link.errors")] },
    Driver {
        names: &["sfc"],
        rules: &[
            also(MISSED, "port_rx_nodesc_drops + rx_nodesc_trunc"),
            also(FIFO, "link.fifo"),
            also(ERRORS, "link.errors"),
            also(DROPPED, "rx_noskb_drops"),
            also(XDP, "rx_xdp_drops"),
        ],
    },
];

/// A NIC's driver, and its statistics by the terms that name them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverCounts {
    pub driver: &'static Driver,
    /// `None` if they were not read this time.
    pub statistics: Option<BTreeMap<&'static str, u64>>,
}

impl Rule {
    pub fn added(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.formula.split(" - ").take(1).flat_map(|sum| sum.split(" + "))
    }

    pub fn subtracted(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.formula.split(" - ").skip(1)
    }
}

impl Driver {
    pub fn named(name: &str) -> Option<&'static Self> {
        DRIVERS.iter().find(|driver| driver.names.contains(&name))
    }

    /// The terms that are statistics of ethtool. Some repeat.
    pub fn terms(&self) -> impl Iterator<Item = &'static str> {
        let all = self.rules.iter().flat_map(|rule| rule.added().chain(rule.subtracted()));
        all.filter(|term| !term.starts_with("link.") && *term != "kernel")
            .map(|term| term.trim_end_matches('?'))
    }

    /// The term that stands for a statistic.
    pub fn term_for(&self, name: &str) -> Option<&'static str> {
        let name = name.trim_start();
        self.terms().find(|term| match term.split_once('*') {
            None => *term == name,
            Some((start, end)) => {
                let number = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
                number.is_some_and(|number| number.parse::<u32>().is_ok())
            }
        })
    }
}
