//! The budget under a hot uprobe.

use std::{process::Command, thread::sleep, time::Duration};

use pilotlight_tests::{Exporter, Metrics, eventually_within, wait_until, workload};

use crate::{driver::*, probes_in};

fn coverage(metrics: &Metrics, probe: &str) -> f64 {
    metrics.value("pilotlight_coverage_ratio", &[("source", "probes"), ("name", probe)])
}

fn start(limits: &str) -> (Calls, Exporter) {
    let probes = probes_in(&workload("calls"), &["function: tick", "function: delay"]);
    let config = EXACT.replace("cpu: off, cpu_per_core: off", limits) + &probes;
    (Calls::start(&mut Command::new(workload("calls"))), Exporter::start(&config))
}

#[test]
fn the_budget_steps_in_and_out_and_the_rate_stays_within_a_tenth() {
    // The rate is chosen from the probe's cost on this machine, so that it would take a quarter
    // of a CPU, and the workload keeps its pace whether or not it is probed.
    let (mut calls, exporter) = start("cpu: off, cpu_per_core: off");
    let fastest = (0..5).map(|_| calls.run("tick", 200, 0).seconds / 200.0).fold(1.0, f64::min);
    let rate = (0.25 / fastest) as u32;
    drop(exporter);
    let (mut calls, exporter) = start("cpu: off, cpu_per_core: 1%");
    wait_until("the budget to step in", || {
        calls.run("paced", 500, rate);
        coverage(&exporter.metrics(), "tick") < 1.0
    });

    // Other work on the machine makes the pace uneven, which can spoil a few cycles' estimate.
    eventually_within(Duration::from_secs(180), "the estimate to hold", || {
        let first = exporter.metrics();
        let truth = calls.run("paced", 8000, rate).calls;
        let metrics = exporter.metrics();
        let estimates = [
            calls_of(&metrics, "tick") - calls_of(&first, "tick"),
            durations_of(&metrics, "tick").count - durations_of(&first, "tick").count,
        ];
        let holds = estimates.iter().all(|estimate| (estimate / truth - 1.0).abs() < 0.1);
        if holds && coverage(&metrics, "tick") < 1.0 {
            return Ok(());
        }
        Err(format!("{estimates:?} against {truth}"))
    });
    assert_eq!(coverage(&exporter.metrics(), "delay"), 1.0, "a quiet probe stays exact");

    wait_until("the budget to step out", || {
        exporter.log().contains("exact again") && coverage(&exporter.metrics(), "tick") == 1.0
    });
    let mut counted = || {
        let before = calls_of(&exporter.metrics(), "tick");
        calls.run("tick", 1000, 0);
        calls_of(&exporter.metrics(), "tick") - before
    };
    wait_until("exact counts", || counted() == 1000.0);
    assert!(exporter.log().contains("probes tick: over the CPU budget"));
}

#[test]
fn a_function_called_without_pause_is_held_to_the_default_limits_and_its_counters_never_fall() {
    let (mut calls, exporter) = start("");
    calls.begin("paced", 600_000, 100_000_000);
    wait_until("the budget to step in", || coverage(&exporter.metrics(), "tick") < 0.5);
    let mut before = exporter.metrics();
    for _ in 0..40 {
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
