//! Event counts beside perf's and ftrace's, on kernels where tracefs is mounted.

use std::{fs, process::Command};

use pilotlight_tests::{Exporter, Process, assert_in_guest, pilotlight, run, sh, wait_until, workload};
use serde_json::json;

const QUIET: &str = "cpu: {enabled: false}\ndrops: {enabled: false}\ndefault_probes: false\n";

/// perf runs at the same time, so its counts also show that pilotlight hides nothing from it.
#[test]
fn counts_equal_those_of_perf_stat_with_and_without_a_filter() {
    assert_in_guest();
    let cases = [
        ("syscalls:sys_enter_getppid", "", 1000),
        ("signal:signal_deliver", "", 10),
        ("syscalls:sys_enter_pwrite64", "count > 30 || count & 2", 25),
        ("signal:signal_deliver", "sig == 12", 3),
        ("task:task_rename", "newcomm ~ \"ev*_kno?n\" && oldcomm == \"events_known\"", 6),
    ];
    let mut config = format!("{QUIET}limits: {{series: 100000, cpu: off, cpu_per_core: off}}\nevents:\n");
    let mut perf = Command::new("perf");
    perf.args(["stat", "-x", ","]);
    for (index, (event, filter, _)) in cases.iter().enumerate() {
        config += &format!("  - name: case{index}\n    match: {event}\n");
        perf.args(["-e", event]);
        if !filter.is_empty() {
            config += &format!("    where: {filter}\n");
            perf.args(["--filter", filter]);
        }
    }
    config += "  - {name: all, match: 'syscalls:*', stacks: true, by: [comm], max_series: 1000}\n";
    let ftrace = || {
        sh("cd /sys/kernel/tracing; cat set_event tracing_on kprobe_events events/task/task_rename/filter")
    };
    let before = ftrace();
    let exporter = Exporter::start_with(&config, &["--comm", "events_known"]);
    let by_perf = run(perf.arg(workload("events_known"))).success().stderr;
    let by_perf: Vec<f64> = by_perf.lines().filter_map(|line| line.split(',').next()?.parse().ok()).collect();

    let metrics = exporter.metrics();
    for (index, (event, filter, known)) in cases.into_iter().enumerate() {
        let ours = metrics.value("pilotlight_events_total", &[("name", &format!("case{index}"))]);
        assert_eq!([ours, by_perf[index]], [f64::from(known); 2], "{event} where {filter}");
    }
    let among_all = [("name", "all"), ("event", "syscalls:sys_exit_getppid"), ("comm", "events_known")];
    assert_eq!(metrics.value("pilotlight_events_total", &among_all), 1000.0, "{}", exporter.log());
    assert_eq!(ftrace(), before);
}

#[test]
fn a_hot_event_falls_under_the_budget() {
    assert_in_guest();
    let config = format!(
        "{QUIET}limits: {{cpu_per_core: 0.5%}}\nevents: [{{name: hot, match: 'raw_syscalls:*', by: [id]}}]"
    );
    let exporter = Exporter::start(&config);
    let _busy =
        Process::spawn(Command::new("timeout").args(["120", "dd", "if=/dev/zero", "of=/dev/null", "bs=1"]));
    let coverage =
        || exporter.metrics().value("pilotlight_coverage_ratio", &[("source", "events"), ("name", "hot")]);
    wait_until("the budget to step in", || coverage() < 0.9);
    let writes = || exporter.metrics().sum("pilotlight_events_total", &[("field_id", "1")]);
    let earlier = writes();
    wait_until("the estimate to go on", || writes() > earlier);
    assert_eq!(fs::read_to_string("/sys/kernel/tracing/set_event").unwrap(), "");
}

#[test]
fn events_inside_spin_locks_are_counted_only_in_ways_that_cannot_deadlock() {
    assert_in_guest();
    let count = |arguments: &[&str]| run(pilotlight(&["events", "-c", "true"]).args(arguments));
    let refusal = count(&["lock:*", "--stacks"]).exits_with(2).stderr;
    assert!(refusal.contains("could deadlock"), "{refusal}");
    let beside_calls = count(&["lock:*", "syscalls:sys_enter_exit_group", "--by", "comm"]).success();
    assert!(beside_calls.stderr.contains("could deadlock") && beside_calls.stdout.contains("exit_group"));
    let alone = count(&["lock:*", "--by", "comm"]).success().stderr;
    assert!(!alone.contains("left out"), "{alone}");
}

#[test]
fn counts_are_split_by_the_pod_that_a_cgroup_belongs_to() {
    assert_in_guest();
    let container = "e7".repeat(32);
    let pod = "/sys/fs/cgroup/kubepods/pod0e7e7e7e-1111-2222-3333-444444444444";
    let log = format!("/var/log/containers/web-0_shop_app-{container}.log");
    sh(&format!("mkdir -p {pod}/{container} /var/log/containers; touch {log}"));
    let program = workload("events_known").display().to_string();
    let command = format!("sh -c '{program}; echo $$ >{pod}/{container}/cgroup.procs; {program}; {program}'");
    let arguments =
        ["events", "sys_enter_getpgrp", "--where", "comm == events_known", "--by", "pod", "-o", "json"];
    let finished = run(pilotlight(&arguments).args(["--cpu-per-core", "off", "-c", &command]));
    sh(&format!("rm {log}; rmdir {pod}/{container} {pod}; rmdir /sys/fs/cgroup/kubepods || true"));
    let event = "syscalls:sys_enter_getpgrp";
    let expected = json!([{"event": event, "namespace": "shop", "pod": "web-0", "count": 10}, {"event": event, "count": 5}]);
    assert_eq!(finished.success().json()["events"], expected);
}
