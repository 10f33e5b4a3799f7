//! The NICs that `tests/guest/run --nics` adds.

use pilotlight_tests::{Exporter, sh, wait_until, workload};

use super::rig::Pair;
use crate::drops_anywhere::traffic::*;

#[test]
fn a_ring_that_overflows_is_counted_though_only_ethtool_shows_it() {
    let pair = Pair::of("vmxnet3");
    let nic = pair.receiver.as_str();
    // The thread that empties the ring cannot run while the sender keeps their CPU.
    sh(&format!(
        "echo 1 >/sys/class/net/{nic}/threaded; for thread in $(pgrep ^napi/{nic}-); do taskset -p 1 $thread; done"
    ));
    let (exporter, mut sent) = (Exporter::start(&exact("")), 0.0);
    wait_until("the ring to overflow", || {
        pair.send(3000);
        sent += 3000.0;
        pair.statistic("pkts rx OOB") > 0.0
    });
    let missed = [("interface", nic), ("reason", "NIC_MISSED"), ("stage", "nic"), ("class", "loss")];
    await_sum(&exporter, DROPS, &missed, || pair.statistic("pkts rx OOB"));
    await_sum(&exporter, DROPS, &[("interface", nic)], || sent);
    await_sum(&exporter, OFFERED, &[("interface", nic), ("uplink", "true")], || sent);

    // This restarts the device's counters, but not the kernel's.
    sh(&format!("ip link set {nic} down; ip link set {nic} up"));
    pair.send(10);
    await_sum(&exporter, DROPS, &[("interface", nic)], || sent + 10.0);
}

#[test]
fn what_xdp_drops_in_the_driver_is_no_loss() {
    let pair = Pair::of("virtio_net");
    let nic = pair.receiver.as_str();
    sh(&format!("ip link set {nic} xdpdrv object {} section xdp", workload("xdp_drop").display()));
    let exporter = Exporter::start(&exact(""));
    pair.send(200);
    await_sum(&exporter, DROPS, &[("interface", nic), ("reason", "XDP"), ("class", "policy")], || 200.0);
    assert_eq!(sh(&format!("cat /sys/class/net/{nic}/statistics/rx_dropped")), "200\n");
    assert_eq!(exporter.metrics().sum(DROPS, &[("interface", nic)]), 200.0);
}
