//! Off-CPU profiles, delays and `tasks` in the guests, with what only a guest may do.

mod waits_anywhere;

use std::{fs, process::Command};

use pilotlight_tests::{
    Cgroup, Exporter, Process, Signal, Undo, assert_in_guest, eventually, sh, start_one_shot, wait_until,
};
use serde_json::Value;
use waits_anywhere::rig::*;

const IO_WAIT: &str = "pilotlight_io_wait_seconds_total";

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
    let mut waits = Waits::start(600.0, &["sync_file", "read_disk"]);
    cgroup.add(waits.process.pid());
    let mut tasks = start_one_shot(&["tasks", "-o", "json", "--by", "pod", "--pid", &waits.pid()]);
    waits.begin();
    let in_stat = || waits.sum_over_threads("stat", 41) / 100.0;
    wait_until("two seconds of I/O wait", || in_stat() > 2.0);
    waits.halt();
    let finished = tasks.stop(Signal::SIGINT).success();
    let row = &finished.json()["tasks"][0];
    assert!(row["unit"] == *cgroup.unit && !finished.stderr.contains("task_delayacct"), "{row}");
    assert_near("tasks", row["io_wait_ns"].as_f64().unwrap() / 1e9, in_stat(), 0.02 * in_stat());
    let counted = exporter.metrics().value(IO_WAIT, &[("unit", &cgroup.unit)]);
    assert_near("the metric", counted, in_stat(), 0.02 * in_stat());
    drop(waits);
}

#[test]
fn without_it_and_for_processes_that_have_ended_the_metric_has_the_cgroups_pressure() {
    assert_in_guest();
    let (cgroup, exporter) = (Cgroup::create(), Exporter::start(""));
    let mut waits = Waits::start(2.0, &["sync_file"]);
    cgroup.add(waits.process.pid());
    waits.run();
    drop(waits);
    let metrics = exporter.metrics();
    for (name, file) in [(IO_WAIT, "io.pressure"), (RUNQUEUE, "cpu.pressure")] {
        let pressure = fs::read_to_string(format!("/sys/fs/cgroup/{}/{file}", cgroup.unit)).unwrap();
        let some = pressure.lines().next().unwrap().rsplit('=').next().unwrap().parse::<f64>().unwrap() / 1e6;
        assert!(some > 0.0);
        assert_near(file, metrics.value(name, &[("unit", &cgroup.unit)]), some, 0.02 * some);
    }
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

/// A warning would end the guest. The hog also makes the command slow to finish, and the waits of that time must not count.
#[test]
fn threads_that_starve_inside_a_kretprobe_get_the_time_of_the_run_and_the_kernel_does_not_warn() {
    assert_in_guest();
    let exporter = Exporter::start("probes: [{function: hrtimer_nanosleep, mechanism: kprobe}]");
    // The spinner uses up the time that Linux 6.12 keeps for ordinary threads.
    let mut waits = Waits::start(600.0, &["take_nap", "spin"]);
    sh(&format!("taskset -acp 0 {}", waits.pid()));
    waits.begin();
    wait_until("a nap in the probe", || {
        let status = exporter.status();
        let is_entered = |probe: &Value| probe["name"] == "hrtimer_nanosleep" && probe["in_progress"] != 0;
        status["probes"].as_array().unwrap().iter().any(|probe| probe["up"] == true && is_entered(probe))
    });
    let mut hog = Command::new("taskset");
    let _hog = Process::spawn(hog.args(["-c", "0", "chrt", "-f", "1", "sh", "-c", "while :; do :; done"]));
    let mut profiler = waits.profiler(&["-t", "3"]);
    sh(&format!("taskset -acp 1 {}", profiler.pid()));
    let profile = Waited::parse(&profiler.wait().success().stdout);
    let seconds = |comm: &str, state: &str| {
        let stacks = profile.0.iter().filter(|stack| stack["comm"] == comm && stack["state"] == state);
        stacks.map(|stack| stack["ns"].as_f64().unwrap() / 1e9).sum::<f64>()
    };
    let (starved, whole_run) = (seconds("take_nap", "runqueue"), seconds("waits", "sleep"));
    assert!(whole_run >= 3.0 && starved > whole_run / 2.0, "{profile}");
    assert_near("the naps", starved + seconds("take_nap", "sleep"), whole_run, 0.05 * whole_run);
}
