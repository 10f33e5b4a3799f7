//! pilotlight harms no program, never hangs, and keeps its memory limit, whatever it meets.

mod breakpoints;
#[allow(dead_code)]
#[path = "../host_probes/driver.rs"]
mod driver;
mod hangs;
mod memory;
mod names;
#[allow(dead_code)]
#[path = "../host_stacks/watched.rs"]
mod watched;

use pilotlight_tests::workload;

fn path_of(name: &str) -> String {
    workload(name).display().to_string()
}
