//! Each driver's statistics. `statistics/` has the names that its source gives a device with two queues.

use super::*;
use crate::collect::drops::{
    drivers::{DRIVERS, Driver, DriverCounts},
    read::nics::sums,
};

/// A NIC whose every statistic starts at 1,000.
struct Nic {
    node: Node,
    driver: &'static Driver,
    statistics: Vec<(String, u64)>,
}

fn names(file: &str) -> Option<String> {
    fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("src/collect/drops/replay/statistics").join(file),
    )
    .ok()
}

impl Nic {
    fn of(file: &str) -> Self {
        let driver = Driver::named(file.trim_end_matches("-6.1")).unwrap();
        let statistics = names(file).unwrap().lines().map(|name| (name.to_owned(), 1000)).collect();
        let mut nic = Self { node: Node::traced(), driver, statistics };
        nic.node.nic().dropped = 5000;
        nic.gain(&[]);
        nic
    }

    /// Adds to every statistic of each name, and takes a reading.
    fn gain(&mut self, gains: &[(&str, u64)]) -> Vec<String> {
        for (name, gain) in gains {
            let named: Vec<_> = self.statistics.iter_mut().filter(|(own, _)| own.trim() == *name).collect();
            assert!(!named.is_empty(), "the driver has no {name}");
            named.into_iter().for_each(|(_, value)| *value += gain);
        }
        let statistics =
            Some(sums(self.statistics.iter().map(|(name, value)| (self.driver.term_for(name), *value))));
        self.node.reader.kernel.links.as_mut().unwrap()[0].driver =
            Some(DriverCounts { driver: self.driver, statistics });
        self.node.read();
        self.node.drops()
    }
}

#[test]
fn a_full_ring_and_a_full_port_buffer_are_each_counted_once() {
    // The last two are what the driver adds to the link's `missed` and `dropped` meanwhile.
    for (driver, ring, port, missed, dropped) in [
        ("mlx5_core", "rx_out_of_buffer", "rx_discards_phy", 30, 7),
        ("ixgbe", "rx_no_dma_resources", "rx_missed_errors", 7, 0),
        ("ice", "rx_dropped", "rx_dropped.nic", 0, 30),
        ("i40e", "rx_missed_errors", "port.rx_discards", 30, 0),
        ("bnxt_en", "[1]: rx_discards", "rx_discard_packets_cos4", 30, 0),
    ] {
        let mut nic = Nic::of(driver);
        *nic.node.nic() =
            LinkStatistics { packets: 100, missed, dropped: 5000 + dropped, ..LinkStatistics::default() };
        assert_eq!(nic.gain(&[(ring, 30), (port, 7)]), ["NIC_FIFO 7", "NIC_MISSED 30"], "{driver}");
        assert_eq!(nic.node.sum(OFFERED, &[("uplink", "true")]), 137.0, "{driver}");
    }
}

#[test]
fn drops_that_no_link_statistic_shows_are_summed_over_the_queues() {
    assert_eq!(Nic::of("vmxnet3").gain(&[("pkts rx OOB", 15), ("ring full", 9)]), ["NIC_MISSED 30"]);
    let gains =
        [("rx_no_buffers_posted[0]", 20), ("rx_no_buffers_posted[1]", 10), ("rx_queue_drop_cnt[0]", 32)];
    let driver =
        [("rx_skb_alloc_fail", 4), ("rx_dropped", 4), ("rx_dropped_pkt[1]", 4), ("rx_buf_alloc_fail", 99)];
    assert_eq!(Nic::of("gve").gain(&[&gains[..], &driver].concat()), ["NIC_DROPPED 6", "NIC_MISSED 30"]);
}

#[test]
fn each_of_enas_allowances_is_a_loss_of_its_own_in_its_direction() {
    let mut nic = Nic::of("ena");
    let gains = [("bw_in", 1), ("bw_out", 20), ("pps", 300), ("conntrack", 4000), ("linklocal", 50_000)];
    let names = gains.map(|(name, gain)| (format!("{name}_allowance_exceeded"), gain));
    nic.gain(&[("conntrack_allowance_available", 7)]);
    nic.gain(&names.each_ref().map(|(name, gain)| (name.as_str(), *gain)));
    for (name, gain) in gains {
        let reason = format!("NIC_ALLOWANCE_{}", name.to_uppercase());
        assert_eq!(
            nic.node.sum(DROPS, &[("reason", &reason), ("stage", "nic"), ("class", "loss")]),
            gain as f64
        );
    }
    assert_eq!(["rx", "tx"].map(|way| nic.node.sum(DROPS, &[("direction", way)])), [4301.0, 50_020.0]);
}

#[test]
fn what_xdp_drops_is_policy_whether_or_not_the_driver_adds_it_to_its_drops() {
    for (driver, names) in [
        ("virtio_net", &["rx1_drops", "rx_drops", "rx1_xdp_drops", "rx_xdp_drops"][..]),
        ("virtio_net-6.1", &["rx_queue_1_drops", "rx_queue_1_xdp_drops"]),
        ("ena", &["queue_1_rx_xdp_drop"]),
    ] {
        let mut nic = Nic::of(driver);
        // The link is read first, and so is a little behind.
        for (in_link, in_driver) in [(89_000, 90_000), (1000, 0)] {
            nic.node.nic().dropped += in_link;
            nic.gain(&names.iter().map(|&name| (name, in_driver)).collect::<Vec<_>>());
        }
        assert_eq!(nic.node.drops(), ["XDP 90000"], "{driver}");
        assert_eq!(nic.node.sum(DROPS, &[("class", "policy"), ("stage", "nic")]), 90_000.0);
    }
    // In Linux 6.1, and in Amazon's own driver, the link has only the ring's drops.
    let mut nic = Nic::of("ena");
    nic.gain(&[("queue_0_rx_xdp_drop", 90_000)]);
    nic.gain(&[]);
    nic.node.nic().dropped += 30;
    assert_eq!(nic.gain(&[("queue_0_rx_xdp_drop", 90_000)]), ["NIC_MISSED 30", "XDP 180000"]);
}

#[test]
fn a_firmware_that_fails_to_answer_once_adds_nothing() {
    let mut nic = Nic::of("mlx5_core");
    let true_values = nic.statistics.clone();
    nic.statistics.iter_mut().for_each(|(_, value)| *value = 0);
    nic.gain(&[]);
    nic.statistics = true_values;
    assert_eq!(nic.gain(&[("rx_out_of_buffer", 3)]), ["NIC_MISSED 3"]);
}

#[test]
fn every_term_of_these_drivers_is_a_statistic_that_they_have() {
    let all: String = [
        "virtio_net",
        "virtio_net-6.1",
        "ena",
        "gve",
        "vmxnet3",
        "mlx5_core",
        "ixgbe",
        "ice",
        "i40e",
        "bnxt_en",
    ]
    .into_iter()
    .flat_map(names)
    .collect();
    for driver in DRIVERS.iter().filter(|driver| names(driver.names[0]).is_some()) {
        // That is the name in older versions of i40e.
        for term in driver.terms().filter(|&term| term != "port.rx_dropped") {
            assert!(all.lines().any(|name| driver.term_for(name) == Some(term)), "{term}");
        }
    }
}

#[test]
fn packets_are_offered_while_the_drivers_statistics_are_not_read_and_its_losses_follow() {
    let mut nic = Nic::of("ice");
    nic.node.reader.kernel.links.as_mut().unwrap()[0].driver.as_mut().unwrap().statistics = None;
    nic.node.nic().packets = 500;
    assert_eq!(nic.node.window().sum(OFFERED, &[]), 500.0);
    assert_eq!(nic.gain(&[("rx_dropped", 3)]), ["NIC_MISSED 3"]);
}
