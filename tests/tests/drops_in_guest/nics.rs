//! The NICs that `tests/guest/run --nics` adds.

use std::process::Command;

use pilotlight_tests::{Exporter, Undo, assert_in_guest, run, sh, wait_until, workload};

use crate::drops_anywhere::traffic::*;

/// Two NICs that are wired to each other.
struct Pair {
    sender: String,
    receiver: String,
    _unload: Undo,
}

impl Pair {
    fn of(driver: &str) -> Self {
        assert_in_guest();
        let unload = Undo::shell(format!("rmmod {driver}"));
        let names = sh(&format!("modprobe {driver}; ls /sys/class/net | grep ^eth"));
        let [sender, receiver] = names.lines().map(str::to_owned).collect::<Vec<_>>().try_into().unwrap();
        for name in [&sender, &receiver] {
            sh(&format!("sysctl -qw net.ipv6.conf.{name}.disable_ipv6=1; ip link set {name} up"));
        }
        wait_until("the links", || sh("cat /sys/class/net/eth*/carrier") == "1\n1\n");
        Self { sender, receiver, _unload: unload }
    }

    /// Frames of a type that the kernel has no protocol for.
    fn send(&self, frames: u32) {
        run(Command::new(workload("traffic")).args([
            "frames",
            &self.sender,
            &self.receiver,
            &frames.to_string(),
        ]))
        .success();
    }

    /// The receiver's statistics whose names end so, as ethtool reads them.
    fn statistic(&self, ending: &str) -> f64 {
        let all = sh(&format!("ethtool -S {}", self.receiver));
        let values =
            all.lines().filter_map(|line| line.rsplit_once(": ")).filter(|(name, _)| name.ends_with(ending));
        values.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }
}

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
