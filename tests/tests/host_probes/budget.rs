//! The budget under a hot uprobe. Its unit tests cover other loads, on a simulated clock.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use pilotlight_tests::{Exporter, Metrics, PATIENCE, private_workload, wait_until};

use crate::{driver::*, probes_in};

fn coverage(metrics: &Metrics, probe: &str) -> f64 {
    metrics.value("pilotlight_coverage_ratio", &[("source", "probes"), ("name", probe)])
}

fn config(limits: &str) -> String {
    let probes = probes_in(&private_workload("calls"), &["function: tick", "function: delay"]);
    EXACT.replace("cpu: off, cpu_per_core: off", limits) + &probes
}

#[test]
fn a_function_called_without_pause_is_held_to_the_default_limits_and_its_counters_never_fall() {
    let mut calls = Calls::start(&mut Command::new(private_workload("calls")));
    let exporter = Exporter::start(&config(""));
    calls.begin("paced", 600_000, 100_000_000);
    wait_until("the budget to step in", || coverage(&exporter.metrics(), "tick") < 0.5);
    let (mut before, start) = (exporter.metrics(), Instant::now());
    // Longer than a cycle, so that it is read while attached and while detached.
    while start.elapsed() < Duration::from_secs(3) {
        sleep(Duration::from_millis(50));
        let now = exporter.metrics();
        let (old, new) = (durations_of(&before, "tick"), durations_of(&now, "tick"));
        assert!(calls_of(&now, "tick") >= calls_of(&before, "tick") && new.sum >= old.sum);
        assert!(old.buckets.iter().zip(&new.buckets).all(|(old, new)| new.1 >= old.1), "{old:?} {new:?}");
        before = now;
    }
    wait_until("the cost to be within the limit", || {
        (1e-4..=0.05).contains(&status_of(&exporter, "tick")["cost"].as_f64().unwrap())
    });
    assert!(before.value("pilotlight_hook_cpu_seconds_total", &[("name", "tick")]) > 0.0);
}

mod alone {
    use super::*;

    /// The calls that the workload made in one action, as soon as that ends.
    fn calls_at_end_of(calls: &Calls, action: u32) -> f64 {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let output = calls.process.stdout();
            let mut lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            if let Some(line) = lines.find(|line| line.starts_with(&format!("done {action} "))) {
                return line.split_whitespace().last().unwrap().parse().unwrap();
            }
            assert!(Instant::now() < deadline, "action {action} did not end");
            sleep(Duration::from_millis(20));
        }
    }

    #[test]
    fn the_budget_steps_in_and_out_and_a_steady_rate_is_estimated_within_a_tenth() {
        // The rate is steady only if the workload has a CPU to itself.
        let mut calls = Calls::start(Command::new("nice").args(["-n", "-20"]).arg(private_workload("calls")));
        // At this rate the probe would take a quarter of a CPU, so the pace is the same with and without it.
        let exporter = Exporter::start(&config("cpu: off, cpu_per_core: off"));
        let fastest = (0..5).map(|_| calls.run("tick", 200, 0).seconds / 200.0).fold(1.0, f64::min);
        let rate = (0.25 / fastest) as u32;
        exporter.reload(&config("cpu: off, cpu_per_core: 1%")).ok();

        // The actions follow one another without a pause, so neither scrape meets an edge of the load.
        let [lead_in, measured, _] = [3000, 10_000, 700].map(|length| calls.begin("paced", length, rate));
        calls_at_end_of(&calls, lead_in);
        let first = exporter.metrics();
        let truth = calls_at_end_of(&calls, measured);
        let last = exporter.metrics();
        for metrics in [&first, &last] {
            assert!(coverage(metrics, "tick") < 0.2, "{}", coverage(metrics, "tick"));
            assert_eq!(coverage(metrics, "delay"), 1.0, "a quiet probe stays exact");
        }
        let counted = calls_of(&last, "tick") - calls_of(&first, "tick");
        let timed = durations_of(&last, "tick").count - durations_of(&first, "tick").count;
        println!("{counted} counted and {timed} timed, of {truth} calls");
        assert!([counted, timed].iter().all(|estimate| (estimate / truth - 1.0).abs() < 0.1));

        calls.finish();
        wait_until("the budget to step out", || coverage(&exporter.metrics(), "tick") == 1.0);
        let before = calls_of(&exporter.metrics(), "tick");
        calls.run("tick", 1000, 0);
        assert_eq!(calls_of(&exporter.metrics(), "tick") - before, 1000.0);
        let log = exporter.log();
        assert!(log.contains("probes tick: over the CPU budget") && log.contains("exact again"), "{log}");
    }
}
