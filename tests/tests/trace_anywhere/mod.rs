//! What holds on every kernel.

mod calls;
mod fields;
mod presets;

use pilotlight_tests::{Finished, run_pilotlight};
use serde_json::Value;

pub fn trace(flags: &[&str], command: &str) -> Finished {
    run_pilotlight(&[&["trace", "--cpu-per-core", "off", "-c", command], flags].concat())
}

pub fn lines(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
pub fn traced(flags: &[&str], command: &str) -> Vec<Value> {
    lines(&trace(&[flags, &["-o", "json"]].concat(), command).success().stdout)
}
