//! Settings of the whole machine, and the NICs that `tests/guest/run --nics` adds.

use std::process::Command;

use pilotlight_tests::{Undo, assert_in_guest, run, sh, wait_until, workload};

/// Changes a setting until the result is dropped.
pub fn set(name: &str, value: &str) -> Undo {
    assert_in_guest();
    let undo = Undo::shell(format!("sysctl -qw {name}='{}'", sh(&format!("sysctl -n {name}")).trim()));
    sh(&format!("sysctl -qw {name}='{value}'"));
    undo
}

/// The sum over the CPUs, in a file of `/proc/net/stat`.
pub fn column(table: &str, name: &str) -> f64 {
    let place = table.split_whitespace().position(|own| own == name).unwrap();
    let counts = table.lines().skip(1).map(|line| line.split_whitespace().nth(place).unwrap());
    counts.map(|count| f64::from(u32::from_str_radix(count, 16).unwrap())).sum()
}

/// Two NICs that are wired to each other.
pub struct Pair {
    sender: String,
    pub receiver: String,
    _unload: Undo,
}

impl Pair {
    pub fn of(driver: &str) -> Self {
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
    pub fn send(&self, frames: u32) {
        run(Command::new(workload("traffic")).args([
            "frames",
            &self.sender,
            &self.receiver,
            &frames.to_string(),
        ]))
        .success();
    }

    /// The receiver's statistics whose names end so, as ethtool reads them.
    pub fn statistic(&self, ending: &str) -> f64 {
        let all = sh(&format!("ethtool -S {}", self.receiver));
        let values =
            all.lines().filter_map(|line| line.rsplit_once(": ")).filter(|(name, _)| name.ends_with(ending));
        values.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }
}
