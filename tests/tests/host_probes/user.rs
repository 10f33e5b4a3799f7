//! Functions of a user binary.

use std::process::Command;

use pilotlight_tests::{Exporter, FoldedStack, eventually, private_workload, run, wait_until};

use crate::{driver::*, probed_calls, probes_in};

#[test]
fn a_thousand_calls_count_as_a_thousand_and_those_of_other_processes_do_not() {
    let (mut calls, exporter) = probed_calls(&["function: tick"]);
    Calls::start(&mut Command::new(private_workload("calls"))).run("tick", 500, 0);
    let done = calls.run("tick", 1000, 0);
    let metrics = exporter.metrics();
    assert_timed(&metrics, "tick", 1000, 0.0, done.seconds);
    assert_eq!(metrics.value("pilotlight_probe_up", &[("probe", "tick"), ("mechanism", "uprobe")]), 1.0);
}

#[test]
fn a_known_delay_lands_in_its_bucket() {
    let (mut calls, exporter) = probed_calls(&["function: delay"]);
    // Just over 2^-6 s, so that only a wake-up 15 ms late leaves the bucket.
    let done = calls.run("delay", 20, 16_000);
    let metrics = exporter.metrics();
    assert_timed(&metrics, "delay", 20, 0.016, done.seconds);
    let late = ((done.seconds - 20.0 * 0.016) / 0.015).floor();
    assert!(durations_of(&metrics, "delay").at_most(0.03125) >= 20.0 - late);
}

#[test]
fn recursive_calls_and_calls_that_change_cpu_are_each_timed_whole() {
    let (mut calls, exporter) = probed_calls(&["function: recurse", "function: change_cpu"]);
    let recursed = calls.run("recurse", 5, 9000);
    let moved = calls.run("change_cpu", 10, 5000);
    let metrics = exporter.metrics();
    assert_timed(&metrics, "change_cpu", 10, 0.005, moved.seconds);
    assert_timed(&metrics, "recurse", 20, 0.009, 4.0 * recursed.seconds);
    // The four levels sleep 9, 18, 27 and 36 ms.
    let levels = durations_of(&metrics, "recurse");
    assert!(levels.sum >= 5.0 * 0.09 && levels.at_most(0.0157) <= 5.0 && levels.at_most(0.0313) <= 15.0);
}

#[test]
fn a_hundred_concurrent_sleepers_are_each_timed() {
    let (mut calls, exporter) = probed_calls(&["function: delay"]);
    let done = calls.run("sleepers", 100, 300_000);
    assert_timed(&exporter.metrics(), "delay", 100, 0.3, 100.0 * done.seconds);
}

#[test]
fn sampling_counts_every_call_and_weights_those_it_times() {
    let (mut calls, exporter) = probed_calls(&["function: tick, sample: 16"]);
    calls.run("tick", 16_000, 0);
    let metrics = exporter.metrics();
    let (histogram, cpus) = (durations_of(&metrics, "tick"), receive_softirqs().len() as f64);
    assert_eq!(calls_of(&metrics, "tick"), 16_000.0);
    assert!((histogram.count - 16_000.0).abs() <= 16.0 * cpus, "{histogram:?}");
    assert!(histogram.buckets.iter().all(|(_, count)| count % 16.0 == 0.0), "{histogram:?}");
}

#[test]
fn a_tail_call_is_timed_to_the_return_of_the_function_it_jumps_to() {
    let (mut calls, exporter) = probed_calls(&["function: tail_call"]);
    let done = calls.run("tail_call", 10, 5000);
    assert_timed(&exporter.metrics(), "tail_call", 10, 0.005, done.seconds);
}

#[test]
fn switches_cold_parts_copies_and_loops_to_the_entry_neither_add_nor_lose_calls() {
    let entries = ["function: branch", "function: cloned", "function: count_down"];
    let (mut calls, exporter) = probed_calls(&entries);
    let branched = calls.run("branch", 60, 5000);
    let counted = calls.run("count_down", 100, 0);
    let metrics = exporter.metrics();
    assert_timed(&metrics, "branch", 60, 0.0, branched.seconds);
    assert!(durations_of(&metrics, "branch").sum >= 10.0 * 0.005, "the cold part sleeps");
    assert_timed(&metrics, "cloned", 60, 0.0, branched.seconds);
    assert!(status_of(&exporter, "cloned")["symbol"].as_str().unwrap().starts_with("cloned."));
    assert_timed(&metrics, "count_down", 100, 0.0, counted.seconds);
    assert_eq!(lost(&metrics, "never_returned"), 0.0);
}

/// Waits until `never_returned` calls are counted as such, and none is left in the table.
fn assert_nothing_leaks(exporter: &Exporter, probe: &str, returned: f64, never_returned: f64) {
    wait_until("abandoned calls to be given up", || status_of(exporter, probe)["in_progress"] == 0);
    let metrics = exporter.metrics();
    assert_eq!(calls_of(&metrics, probe), returned + never_returned);
    assert_eq!(durations_of(&metrics, probe).count, returned);
    assert_eq!(lost(&metrics, "never_returned"), never_returned);
}

#[test]
fn calls_left_by_longjmp_are_counted_and_leak_nothing() {
    let (mut calls, exporter) = probed_calls(&["function: maybe_escape"]);
    calls.run("escapers", 10, 100);
    assert_nothing_leaks(&exporter, "maybe_escape", 500.0, 500.0);
}

/// Runs a workload that catches 50 of the 100 calls of its first probe.
fn run_probed(name: &str, entries: &[&str]) -> Exporter {
    let exporter = Exporter::start(&format!("{EXACT}{}", probes_in(&private_workload(name), entries)));
    assert_eq!(run(&mut Command::new(private_workload(name))).success().stdout, "caught 50\n");
    assert_nothing_leaks(&exporter, "total", 50.0, 50.0);
    exporter
}

#[test]
fn cpp_functions_go_by_readable_names_and_exceptions_pass_through() {
    let entries = ["name: total, function: 'shop::Cart::total'", "function: 'shop::twice'"];
    let exporter = run_probed("calls_throw", &entries);
    assert_timed(&exporter.metrics(), "shop::twice", 20, 0.0, f64::INFINITY);
}

#[test]
fn rust_functions_go_by_readable_names_and_panics_pass_through() {
    run_probed("calls_panic", &["name: total, function: 'calls_panic::shop::total'"]);
}

#[test]
fn a_stripped_go_program_survives_while_its_stacks_move() {
    let entries = ["name: total, function: main.total", "name: descend, function: 'main.(*Tree).Descend'"];
    let exporter = run_probed("calls_go", &entries);
    assert_timed(&exporter.metrics(), "descend", 1000, 0.02, f64::INFINITY);
}

#[test]
fn names_past_max_series_fold_into_one_overflow_series() {
    let (mut calls, exporter) = probed_calls(&["function: tick, by: comm, max_series: 3"]);
    calls.run("rename", 100, 10);
    let metrics = exporter.metrics();
    let counts = metrics.matching(&format!("{DURATIONS}_count"), &[("probe", "tick")]);
    let mut counts: Vec<_> =
        counts.iter().map(|one| (one.label("comm"), one.label("overflow"), one.value)).collect();
    counts.sort_by_key(|(comm, ..)| *comm);
    assert_eq!(counts, [("", "true", 70.0), ("name0", "", 10.0), ("name1", "", 10.0), ("name2", "", 10.0)]);
}

#[test]
fn the_series_limit_of_the_exporter_holds_against_max_series() {
    let mut calls = Calls::start(&mut Command::new(private_workload("calls")));
    let probes = probes_in(&private_workload("calls"), &["function: tick, by: comm, max_series: 1000"]);
    let config = EXACT.replace("limits: {", "limits: {series: 500, ") + &probes;
    let exporter = Exporter::start_with(&config, &["--pid", &calls.process.pid().to_string()]);
    calls.run("rename", 200, 200);
    let metrics = exporter.metrics();
    assert!(metrics.samples.len() <= 500, "{} series", metrics.samples.len());
    assert_eq!(durations_of(&metrics, "tick").count, 200.0);
}

#[test]
fn the_slow_profile_shows_the_slow_caller_and_an_exemplar_leads_to_it() {
    let (mut calls, exporter) = probed_calls(&["function: serve, slow: 200ms"]);
    let done = calls.run("callers", 300, 250_000);
    let is_expected = |stack: &FoldedStack| stack.has_chain(&["_start", "main", "slow_caller", "serve"]);
    let profile = eventually("the slow caller", || {
        let profile = exporter.folded("/debug/pprof/slow?since=5m&probe=serve");
        profile.stacks.iter().any(is_expected).then_some(profile)
    });
    // A fast call is slow only if the machine stalled it for 200 ms.
    let stalls = ((done.seconds - 0.75) / 0.2) as usize;
    assert!(profile.filter(|stack| !is_expected(stack)).stacks.len() <= stalls, "{profile}");

    let scrape = exporter.get_with("/metrics", &[("Accept", "application/openmetrics-text")]).ok().text();
    let exemplar = scrape.lines().find_map(|line| line.split_once(" # {")?.1.split_once('}'));
    let query = exemplar.expect("an exemplar").0.replace('"', "").replace(',', "&");
    assert!(query.contains("probe=serve"), "{query}");
    wait_until(&query, || exporter.folded(&format!("/debug/pprof/slow?{query}")).total() > 0);
}

#[test]
fn a_reload_keeps_unchanged_probes_counting_and_applies_the_rest() {
    let (mut calls, exporter) = probed_calls(&["function: tick", "function: recurse"]);
    let config = |entries: &[&str]| format!("{EXACT}{}", probes_in(&private_workload("calls"), entries));
    calls.begin("paced", 2000, 5000);
    for other in ["function: branch", "function: serve", "function: delay"] {
        exporter.reload(&config(&[other, "function: tick"])).ok();
    }
    let ticks = calls.finish().calls;
    assert_ne!(exporter.reload("probes: [{function: tick, sample: 0}]").status, 200);
    calls.run("delay", 7, 1);

    let metrics = exporter.metrics();
    assert_eq!((calls_of(&metrics, "tick"), durations_of(&metrics, "tick").count), (ticks, ticks));
    assert_eq!(calls_of(&metrics, "delay"), 7.0);
    let names = |name| metrics.matching(name, &[]).len();
    assert_eq!((names("pilotlight_probe_up"), names("pilotlight_coverage_ratio")), (2, 2));
}
