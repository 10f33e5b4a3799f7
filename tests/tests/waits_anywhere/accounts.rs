//! `pilotlight tasks`, and the metrics of delays.

use std::fs;

use pilotlight_tests::{Cgroup, Exporter, PATIENCE, Signal, eventually_within, start_one_shot, wait_until};
use serde_json::Value;

use super::rig::*;

/// The bytes read and written, with those of the children that it has reaped.
fn io_of(waits: &Waits) -> [f64; 2] {
    let text = fs::read_to_string(format!("/proc/{}/io", waits.pid())).unwrap();
    ["read_bytes: ", "write_bytes: "]
        .map(|key| text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap())
}

/// The nanoseconds that its living threads have run, and have waited to.
fn schedstat_of(waits: &Waits) -> [f64; 2] {
    [0, 1].map(|field| waits.sum_over_threads("schedstat", field))
}

fn sum(rows: &[Value], key: &str) -> f64 {
    rows.iter().map(|row| row[key].as_f64().unwrap()).sum()
}

#[test]
fn tasks_agrees_with_proc_about_what_happened_during_the_run() {
    let mut waits = Waits::start(600.0, &["sync_file", "read_disk", "compete", "compete"]);
    let work_until = |waits: &Waits, cpu: f64| {
        waits.process.signal(Signal::SIGCONT);
        wait_until("some work", || schedstat_of(waits)[0] > cpu && io_of(waits)[0] > 0.0);
        waits.halt();
        [io_of(waits), schedstat_of(waits)].concat()
    };
    waits.begin();
    let before = work_until(&waits, 0.3e9);
    let mut tasks = start_one_shot(&["tasks", "-o", "json", "--pid", &waits.pid()]);
    let after = work_until(&waits, before[2] + 1.5e9);
    let finished = tasks.stop(Signal::SIGINT).success();
    let rows = finished.json()["tasks"].as_array().unwrap().clone();
    assert!(
        rows.len() == 1 && rows[0]["pid"] == waits.process.pid() && rows[0]["comm"] == "waits",
        "{rows:?}"
    );
    for (index, key) in ["read_bytes", "write_bytes", "cpu_ns", "runqueue_ns"].into_iter().enumerate() {
        let expected = after[index] - before[index];
        assert!(expected > 0.0, "{key}");
        assert_near(key, sum(&rows, key), expected, 0.001 * expected);
    }
    let is_off = fs::read_to_string("/proc/sys/kernel/task_delayacct").is_ok_and(|setting| setting == "0\n");
    assert_eq!(
        (rows[0]["io_wait_ns"].is_null(), finished.stderr.contains("kernel.task_delayacct=1")),
        (is_off, is_off)
    );
}

#[test]
fn processes_that_live_for_a_moment_each_have_a_row_with_all_of_their_cpu_time() {
    let mut waits = Waits::start(2.0, &["run_child"]);
    let mut tasks = start_one_shot(&["tasks", "-o", "json", "--pid", &waits.pid()]);
    let (before, children) = (io_of(&waits), waits.run()["run_child"].calls);
    let rows = tasks.stop(Signal::SIGINT).success().json()["tasks"].as_array().unwrap().clone();
    let of_children: Vec<_> = rows.iter().filter(|row| row["comm"] == "waits-child").cloned().collect();
    assert_eq!(of_children.len() as f64, children);
    assert_eq!(sum(&rows, "write_bytes"), io_of(&waits)[1] - before[1]);
    // The reaped children's user and system time, in ticks of 10 ms, each rounded down.
    let stat = fs::read_to_string(format!("/proc/{}/stat", waits.pid())).unwrap();
    let ticks: f64 = stat.split(' ').skip(15).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
    let cpu = sum(&of_children, "cpu_ns") / 1e7;
    // A child runs on for a little after its parent has read its time.
    assert!((ticks..1.3 * ticks + 2.0).contains(&cpu), "{cpu} ticks, expected {ticks}");
}

#[test]
fn the_default_config_tells_a_throttled_unit_from_a_starved_one() {
    let (limited_unit, starved_unit) = (Cgroup::create(), Cgroup::create());
    let (mut limited, mut starved) =
        (Waits::start(600.0, &["spin"]), Waits::start(600.0, &["compete", "compete"]));
    limited_unit.add(limited.process.pid());
    limited_unit.limit(10);
    starved_unit.add(starved.process.pid());
    let exporter = Exporter::start_with("", &["--pid", &limited.pid(), "--pid", &starved.pid()]);
    let read = |name, unit: &Cgroup| exporter.metrics().sum(name, &[("unit", &unit.unit)]);
    [&mut limited, &mut starved].into_iter().for_each(Waits::begin);
    wait_until("both to wait", || limited_unit.throttled_seconds() > 1.0 && schedstat_of(&starved)[1] > 1e9);
    [&limited, &starved].into_iter().for_each(Waits::halt);

    let throttled = "pilotlight_throttled_seconds_total";
    eventually_within(PATIENCE, "the kernel's figures", || {
        let found =
            [read(throttled, &limited_unit), read(RUNQUEUE, &starved_unit), read(throttled, &starved_unit)];
        let expected = [limited_unit.throttled_seconds(), schedstat_of(&starved)[1] / 1e9, 0.0];
        let agrees =
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= 0.02 * expected);
        agrees.then_some(()).ok_or(format!("{found:?}, expected {expected:?}"))
    });
    drop((limited, starved));
}
