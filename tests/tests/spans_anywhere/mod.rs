//! What holds on every kernel, with the workload `shop_probes`.

mod jumps;
mod names;
mod spans;
mod values;

use std::collections::BTreeMap;

use pilotlight_tests::{Finished, private_workload, run_pilotlight};
use serde_json::Value;

/// `latency` with these flags and `--binary`, while the workload does one action.
pub fn latency(action: &str, flags: &[&str]) -> Finished {
    let binary = private_workload("shop_probes").display().to_string();
    let common = [
        "latency",
        "-o",
        "json",
        "--cpu-per-core",
        "off",
        "--binary",
        &binary,
        "-c",
        &format!("{binary} {action}"),
    ];
    run_pilotlight(&[&common, flags].concat())
}

/// The same for a run that succeeds, of a workload that does too.
#[track_caller]
pub fn timed(action: &str, flags: &[&str]) -> Value {
    let finished = latency(action, flags).success();
    assert!(!finished.stderr.contains("the command ended"), "{}", finished.stderr);
    finished.json()
}

/// The counts of a result's series, each as its labels and its count: `arg0=1 retval=0: 5`.
pub fn series(result: &Value) -> Vec<String> {
    let describe = |one: &Value| {
        let labels: BTreeMap<String, String> = serde_json::from_value(one["labels"].clone()).unwrap();
        let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        format!("{}: {}", labels.join(" "), one["count"])
    };
    let mut all: Vec<_> = result["series"].as_array().unwrap().iter().map(describe).collect();
    all.sort();
    all
}

/// The calls that took at least this many milliseconds, as far as the buckets tell.
pub fn at_least(result: &Value, milliseconds: u64) -> u64 {
    let buckets = result["buckets"].as_array().unwrap().iter();
    let long = buckets.filter(|bucket| bucket["le_ns"].as_u64().unwrap() >= milliseconds * 1_000_000);
    long.map(|bucket| bucket["count"].as_u64().unwrap()).sum()
}
