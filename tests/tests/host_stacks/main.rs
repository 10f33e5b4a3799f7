//! CPU stacks of workloads with known call chains.
//!
//! A workload runs for an amount of CPU time, and so gives as many samples on a busy machine.
//! Its exec, loading and exit lie outside the known chain. They take about 4 ms for C and 30 ms
//! for CPython, so it runs long enough for a test's allowance to hold several times that.

mod command;
mod faults;
mod languages;
mod names;
mod odd;
mod roots;
mod serve;
mod watched;

use pilotlight_tests::{Folded, FoldedStack, run_pilotlight, workload};

use self::roots::reaches_root;

/// High, so that a fifth of a second gives 600 samples.
const FREQUENCY: &str = "2999";

fn path_of(name: &str) -> String {
    workload(name).display().to_string()
}

fn profile(command: &str) -> Folded {
    profile_with(command, &[])
}

fn profile_with(command: &str, flags: &[&str]) -> Folded {
    let arguments =
        [&["profile", "cpu", "--frequency", FREQUENCY, "-o", "folded", "-c", command], flags].concat();
    let finished = run_pilotlight(&arguments).success();
    assert!(!finished.stderr.contains("the command ended"), "{}", finished.stderr);
    Folded::parse(&finished.stdout)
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
