//! The data folder of a running exporter: restarts, crashes, and disks that fail.

mod faults;
mod restarts;

use std::{path::Path, process::Command};

use pilotlight_tests::{Exporter, Process, wait_until, workload};

/// Short windows, so that a few seconds make several files.
const CONFIG: &str = "window: 250ms\ncpu: {frequency: 199}\n";

fn spinner() -> Process {
    Process::spawn(Command::new(workload("chain")).args(["plain", "300000"]))
}

fn serve(folder: &Path, target: &Process, more: &str) -> Exporter {
    let flags = ["--pid", &target.pid().to_string(), "--data-dir", folder.to_str().unwrap()];
    Exporter::start_with(&format!("{CONFIG}{more}"), &flags)
}

/// The start and the end of each window that it answers with.
fn windows(exporter: &Exporter) -> Vec<(f64, f64)> {
    let all = exporter.get("/windows?metric=pilotlight_events_total").ok().json();
    let time = |window: &serde_json::Value, name| window[name].as_f64().unwrap();
    all["windows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|window| (time(window, "start"), time(window, "end")))
        .collect()
}

/// Waits until it has measured for this many more windows, and has samples of them.
fn await_windows(exporter: &Exporter, count: usize) {
    let since = exporter.status()["now"].as_f64().unwrap();
    wait_until("more windows", || {
        windows(exporter).iter().filter(|window| window.0 >= since).count() >= count
    });
    wait_until("their samples", || {
        exporter.folded(&format!("/debug/pprof/profile?from={since}")).total() > 0
    });
}
