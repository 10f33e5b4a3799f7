//! CPU stacks of workloads with known call chains.

mod command;
mod faults;
mod languages;
mod names;
mod serve;

use pilotlight_tests::{Folded, FoldedStack, run_pilotlight, workload};

/// The frames at which glibc's and Go's threads begin; the C library's are unnamed without its debug file.
const ROOTS: [&str; 8] = [
    "_start",
    "clone",
    "runtime.goexit",
    "runtime.mstart",
    "runtime.mcall",
    "runtime.morestack",
    "runtime.rt0_go",
    "runtime.sigtramp",
];

fn path_of(name: &str) -> String {
    workload(name).display().to_string()
}

/// Profiles a command at 997 Hz.
fn profile(command: &str) -> Folded {
    profile_with(command, &[])
}

fn profile_with(command: &str, flags: &[&str]) -> Folded {
    let arguments =
        [&["profile", "cpu", "--frequency", "997", "-o", "folded", "-c", command], flags].concat();
    let finished = run_pilotlight(&arguments).success();
    assert!(!finished.stderr.contains("the command ended"), "{}", finished.stderr);
    Folded::parse(&finished.stdout)
}

/// Judged by the outermost frame's name, and not by pilotlight's own verdict alone.
fn reaches_root(stack: &FoldedStack) -> bool {
    let root = stack.frames[0].as_str();
    // A task has no user side while it is in execve or exit.
    root.ends_with("_[k]")
        || root.starts_with("libc.so.6+")
        || ROOTS.iter().any(|name| root.trim_start_matches("__").starts_with(name))
}

/// Asserts that at least `least` of the samples are as `expected`, and prints the share for the docs.
#[track_caller]
fn assert_share(what: &str, profile: &Folded, least: f64, expected: impl Fn(&FoldedStack) -> bool) {
    let share = profile.share(&expected);
    println!("{what}: {:.1}% of {} samples", 100.0 * share, profile.total());
    assert!(profile.total() >= 100, "{what}: too few samples\n{profile}");
    let others: String = profile.filter(|stack| !expected(stack)).to_string().chars().take(8000).collect();
    assert!(share >= least, "{what}: only {share}; the others:\n{others}");
}
