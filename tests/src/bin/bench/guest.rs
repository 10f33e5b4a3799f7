//! The fentry and kprobe probes beside libbpf-tools' `funclatency`, under emulation.

use std::{env, process::Command};

use pilotlight_tests::{assert_in_guest, checkout, pilotlight_binary, workload};

use crate::{
    hooks::{added_time, peer, probe_alone},
    rounds,
};

/// The argument with which the benchmark runs itself in the guest.
pub const INSIDE: &str = "--inside-guest";

pub fn boot() {
    workload("bench_udp");
    let mut guest = Command::new(checkout().join("tests/guest/run"));
    guest.args(["6.1", "env"]).arg(format!("PILOTLIGHT_BIN={}", pilotlight_binary().display()));
    let status = guest.arg(env::current_exe().expect("this program's path")).arg(INSIDE).status();
    assert!(status.is_ok_and(|status| status.success()), "the guest failed");
}

pub fn run() {
    assert_in_guest();
    println!("emulated: only the ratios mean anything");
    let [fentry, kprobe, funclatency] = added_time(
        "receive",
        rounds(5),
        [
            ("pilotlight, fentry", &|| probe_alone("mechanism: fentry")),
            ("pilotlight, kprobe", &|| probe_alone("mechanism: kprobe")),
            ("funclatency", &|| peer(&["funclatency", "net_rx_action"], "Tracing")),
        ],
    );
    println!("fentry / funclatency     {}", fentry.over(&funclatency));
    println!("kprobe / funclatency     {}", kprobe.over(&funclatency));
}
