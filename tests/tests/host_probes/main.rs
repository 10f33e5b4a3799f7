//! Latency probes on this machine: uprobes, and the attach methods that its kernel has for softirqs.

mod binaries;
mod budget;
mod driver;
mod kernel;
mod latency;
mod reload;
mod user;

use std::{path::Path, process::Command};

use driver::{Calls, EXACT};
use pilotlight_tests::{Exporter, private_workload};

/// A `probes` section for `binary`, from the other keys of each entry.
fn probes_in(binary: &Path, entries: &[&str]) -> String {
    let entries: Vec<_> = entries.iter().map(|keys| format!("{{binary: {binary:?}, {keys}}}")).collect();
    format!("probes: [{}]", entries.join(", "))
}

/// The workload, and an exporter with these probes in it.
fn probed_calls(entries: &[&str]) -> (Calls, Exporter) {
    let calls = Calls::start(&mut Command::new(private_workload("calls")));
    let config = format!("{EXACT}{}", probes_in(&private_workload("calls"), entries));
    let exporter = Exporter::start_with(&config, &["--pid", &calls.process.pid().to_string()]);
    (calls, exporter)
}
