//! Latency probes on the mechanisms and the kernel features that only a guest has.

#[allow(dead_code)]
#[path = "../host_probes/driver.rs"]
mod driver;
mod harm;
mod keys;
mod mechanisms;

use std::process::Command;

use driver::{Calls, EXACT};
use pilotlight_tests::{Exporter, assert_in_guest, workload};

const MECHANISMS: [&str; 2] = ["fentry", "kprobe"];

/// An exporter with these probes, for the whole machine or for one workload.
fn exporter_with(entries: &[String], target: Option<&Calls>) -> Exporter {
    assert_in_guest();
    let targets = target.map(|calls| format!("targets: {{pids: [{}]}}\n", calls.process.pid()));
    let entries: Vec<_> = entries.iter().map(|keys| format!("{{{keys}}}")).collect();
    Exporter::start(&format!("{EXACT}{}probes: [{}]", targets.unwrap_or_default(), entries.join(", ")))
}

/// A probe of `function` on each mechanism, named `MECHANISM_FUNCTION`.
fn on_each_mechanism(function: &str, more: &str) -> Vec<String> {
    MECHANISMS
        .map(|mechanism| {
            format!("name: {mechanism}_{function}, function: {function}, mechanism: {mechanism}, {more}")
        })
        .into()
}

fn start_calls() -> Calls {
    Calls::start(&mut Command::new(workload("calls")))
}
