//! Off-CPU profiles, delays and `tasks` in the guests, with what only a guest may do.

mod waits_anywhere;

use std::{fs, process::Command};

use pilotlight_tests::{
    Cgroup, Exporter, Process, Signal, Undo, assert_in_guest, eventually, sh, start_one_shot,
};
use waits_anywhere::rig::*;

#[test]
fn with_no_target_a_sleeping_machine_is_left_out_and_a_deadlock_is_not() {
    assert_in_guest();
    let waits = Waits::start(0.0, &["pool", "deadlock"]);
    let mut profiler = start_one_shot(&["profile", "offcpu", "-o", "json", "-t", "3"]);
    let finished = profiler.wait().success();
    let profile = Waited::parse(&finished.stdout);
    assert!(profile.seconds("deadlock", "sleep") >= 3.0 * 3.0, "{profile}");
    assert_eq!(
        profile.seconds("await_work", "sleep") + profile.seconds("worker_thread", "sleep"),
        0.0,
        "{profile}"
    );
    assert!(finished.stderr.contains("--idle keeps them"), "{}", finished.stderr);
    drop(waits);
}

#[test]
fn a_frozen_cgroup_counts_as_stopped() {
    assert_in_guest();
    let (cgroup, waits) = (Cgroup::create(), Waits::start(0.0, &[]));
    cgroup.add(waits.process.pid());
    sh(&format!("echo 1 >/sys/fs/cgroup/{}/cgroup.freeze", cgroup.unit));
    let profile = Waited::parse(&waits.profiler(&["-t", "2"]).wait().success().stdout);
    assert!(
        profile.seconds("main", "stopped") >= 2.0 && profile.seconds("main", "sleep") == 0.0,
        "{profile}"
    );
    drop(waits);
}

#[test]
fn with_delay_accounting_tasks_and_the_metric_have_the_kernels_io_wait() {
    assert_in_guest();
    let _undo = Undo::shell("sysctl -qw kernel.task_delayacct=0");
    sh("sysctl -qw kernel.task_delayacct=1");
    let (cgroup, exporter) = (Cgroup::create(), Exporter::start(""));
    let mut waits = Waits::start(3.0, &["sync_file", "read_disk"]);
    cgroup.add(waits.process.pid());
    let mut tasks = start_one_shot(&["tasks", "-o", "json", "--by", "pod", "--pid", &waits.pid()]);
    let asleep: f64 = waits.run().values().map(|job| job.asleep).sum();
    let finished = tasks.stop(Signal::SIGINT).success();
    let row = &finished.json()["tasks"][0];
    let io_wait = row["io_wait_ns"].as_f64().unwrap() / 1e9;
    // A wait for the journal's thread is no wait for I/O to the kernel.
    assert!(
        row["unit"] == *cgroup.unit && (0.3 * asleep..1.05 * asleep).contains(&io_wait),
        "{asleep}: {row}"
    );
    assert!(!finished.stderr.contains("task_delayacct"), "{}", finished.stderr);

    // The threads are gone by now, so this can only come from the cgroup's pressure.
    let pressure = fs::read_to_string(format!("/sys/fs/cgroup/{}/io.pressure", cgroup.unit)).unwrap();
    let some: f64 = pressure.lines().next().unwrap().rsplit('=').next().unwrap().parse().unwrap();
    let counted = exporter.metrics().value("pilotlight_io_wait_seconds_total", &[("unit", &cgroup.unit)]);
    assert_near("I/O wait", counted, some / 1e6, 0.02 * counted);
    drop(waits);
}

#[test]
fn more_units_than_the_series_limit_allows_fold_into_one() {
    assert_in_guest();
    let cgroups: Vec<_> = (0..8).map(|_| Cgroup::create()).collect();
    let sleepers: Vec<_> = cgroups.iter().map(|_| Process::spawn(Command::new("sleep").arg("600"))).collect();
    cgroups.iter().zip(&sleepers).for_each(|(cgroup, sleeper)| cgroup.add(sleeper.pid()));
    let exporter = Exporter::start("limits: {series: 100}");
    let metrics = eventually("the overflow", || {
        Some(exporter.metrics()).filter(|all| !all.matching(RUNQUEUE, &[("overflow", "true")]).is_empty())
    });
    assert_eq!(metrics.matching(RUNQUEUE, &[]).len(), 100 / 20 + 1);
    drop(sleepers);
}
