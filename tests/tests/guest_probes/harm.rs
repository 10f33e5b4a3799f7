//! Probes that could freeze the kernel, or pilotlight.

use std::process::Command;

use pilotlight_tests::{Exporter, Process, Signal, assert_in_guest, run_pilotlight, wait_until};

use crate::{MECHANISMS, driver::*, exporter_with, on_each_mechanism};

/// Busybox's `cat` stays in `sendfile`, and each change to the kernel's code waits for it.
fn stay_in_the_kernel() -> Process {
    Process::spawn(Command::new("busybox").args(["sh", "-c", "exec busybox cat /dev/urandom >/dev/null"]))
}

#[test]
fn a_probe_on_a_spin_lock_is_refused_with_the_reason() {
    let exporter = exporter_with(&on_each_mechanism("_raw_spin_lock", ""), None);
    for mechanism in MECHANISMS {
        let status = status_of(&exporter, &format!("{mechanism}__raw_spin_lock"));
        assert!(status["up"] == false && status["error"].as_str().unwrap().contains("deadlock"), "{status}");
    }
    let refusal = run_pilotlight(&["lines", "kernel", "_raw_spin_lock", "-t", "1"]).exits_with(1).stderr;
    assert!(refusal.contains("deadlock"), "{refusal}");
}

#[test]
fn while_a_task_stays_in_the_kernel_reloads_scrapes_and_windows_go_on() {
    assert_in_guest();
    let config = |function| format!("window: 1s\nprobes: [{{function: {function}, mechanism: fentry}}]");
    let mut exporter = Exporter::start(&config("vfs_fallocate"));
    let stayer = stay_in_the_kernel();
    wait_until("it to be there", || {
        exporter.folded("/debug/pprof/profile?since=1m&comm=busybox").total() > 10
    });
    for function in ["vfs_truncate", "vfs_open"] {
        exporter.reload(&config(function)).ok();
        assert!(exporter.folded("/debug/pprof/profile?seconds=1").total() > 0);
        assert_eq!(exporter.metrics().value("pilotlight_probe_up", &[("probe", "net_rx_action")]), 1.0);
        exporter.get("/-/healthy").ok();
    }
    println!("{}", status_of(&exporter, "vfs_open"));
    drop(stayer);
    wait_until("the probe to attach", || status_of(&exporter, "vfs_open")["up"] == true);
    wait_until("its calls", || calls_of(&exporter.metrics(), "vfs_open") > 0.0);

    exporter.reload("{}").ok();
    let _stayer = stay_in_the_kernel();
    exporter.reload("default_probes: false").ok();
    exporter.reload("{}").ok();
    exporter.stop(Signal::SIGTERM).success();
}
