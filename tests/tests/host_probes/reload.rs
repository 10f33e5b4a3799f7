//! Probes and events whose own entries stay while the rest of the config changes.

use std::process::Command;

use pilotlight_tests::{Exporter, FoldedStack, Signal, eventually, private_workload, wait_until};

use crate::{driver::*, probed_calls, probes_in};

/// Two processes of one file.
fn two_workloads() -> [Calls; 2] {
    [(); 2].map(|()| Calls::start(&mut Command::new(private_workload("calls"))))
}

/// A probe of `delay` and an entry for the system call that it makes, in `both` processes alone.
fn watching_delays(both: &[Calls; 2]) -> String {
    let [one, other] = both.each_ref().map(|calls| calls.process.pid());
    let filter = format!("common_pid == {one} || common_pid == {other}");
    format!(
        "{EXACT}{}\nevents: [{{match: sys_enter_clock_nanosleep, where: '{filter}', stacks: true}}]\n",
        probes_in(&private_workload("calls"), &["function: delay, slow: 1ms"])
    )
}

fn targeting(calls: &Calls) -> String {
    format!("targets: {{pids: [{}]}}\n", calls.process.pid())
}

#[test]
fn counts_go_on_through_new_targets_window_limits_and_cpu() {
    let mut both = two_workloads();
    let config = watching_delays(&both);
    let exporter = Exporter::start(&config);
    let mut expected = 0.0;
    // After each reload one process calls once and the other ten times.
    for (changed, counted) in [
        (config.clone(), 11.0),
        (config.clone() + &targeting(&both[0]), 1.0),
        (config.replace("window: 1s", "window: 2s") + &targeting(&both[1]), 10.0),
        (config.replace("limits: {", "limits: {series: 2000, memory: 80MiB, "), 11.0),
        (config.replace("cpu: {enabled: false}", "cpu: {frequency: 7}") + &targeting(&both[0]), 1.0),
    ] {
        exporter.reload(&changed).ok();
        both[0].run("delay", 1, 1);
        both[1].run("delay", 10, 1);
        expected += counted;
        let metrics = exporter.metrics();
        let events = metrics.value("pilotlight_events_total", &[]);
        let counts = [calls_of(&metrics, "delay"), durations_of(&metrics, "delay").count, events];
        assert_eq!(counts, [expected; 3], "{changed}");
    }
}

#[test]
fn no_stack_is_taken_of_a_former_target_even_of_a_call_that_was_in_progress() {
    let both = two_workloads();
    let config = watching_delays(&both);
    let exporter = Exporter::start(&config);
    let [mut target, mut former] = both;
    former.begin("delay", 1, 3_000_000);
    wait_until("the call to begin", || status_of(&exporter, "delay")["in_progress"] == 1);
    former.process.signal(Signal::SIGSTOP);
    // By name, so that the former target keeps its breakpoints.
    target.run("rename", 1, 1);
    exporter.reload(&(config + "targets: {comms: [name0]}")).ok();
    assert_eq!(status_of(&exporter, "delay")["in_progress"], 1, "the call is to outlast the reload");
    former.process.signal(Signal::SIGCONT);
    former.run("callers", 1, 2000);

    // These come last through the same ring, so whatever came before has arrived with them.
    target.run("recurse", 1, 2000);
    let of_target = |stack: &FoldedStack| stack.has_chain(&["recurse"]);
    let [slow, events] = ["slow", "events"].map(|kind| {
        eventually("the target's stacks", || {
            Some(exporter.folded(&format!("/debug/pprof/{kind}?since=5m")))
                .filter(|all| all.count(of_target) > 0)
        })
    });
    assert_eq!(slow.count(|stack| !of_target(stack)), 0, "{slow}");
    assert_eq!(events.count(|stack| stack.has_chain(&["slow_caller"])), 0, "{events}");
    assert_eq!(
        durations_of(&exporter.metrics(), "delay").count,
        5.0,
        "the call that had begun is still timed"
    );
}

#[test]
fn a_split_probe_keeps_its_series_when_new_limits_give_it_fewer_or_more() {
    let entry = "function: tick, by: comm, max_series: 20";
    let (mut calls, exporter) = probed_calls(&[entry]);
    let config = format!("{EXACT}{}", probes_in(&private_workload("calls"), &[entry]));
    // Each of the first `names` calls once. Returns the counts of the first name, the sixth, and the overflow.
    let mut round = |series: u32, names: u32| {
        exporter.reload(&config.replace("limits: {", &format!("limits: {{series: {series}, "))).ok();
        calls.run("rename", names, names);
        let metrics = exporter.metrics();
        let count = |label| metrics.sum(&format!("{DURATIONS}_count"), &[label]);
        let counts = [count(("comm", "name0")), count(("comm", "name5")), count(("overflow", "true"))];
        (status_of(&exporter, "tick")["max_series"].as_u64().unwrap(), counts, calls_of(&metrics, "tick"))
    };
    assert_eq!(round(10_000, 2), (20, [1.0, 0.0, 0.0], 2.0));
    // Three quarters of 200 series are five histograms, one of them for the overflow.
    assert_eq!(round(200, 6), (4, [2.0, 0.0, 2.0], 8.0));
    assert_eq!(round(10_000, 6), (20, [3.0, 1.0, 2.0], 14.0));
    assert_eq!(durations_of(&exporter.metrics(), "tick").count, 14.0);
}
