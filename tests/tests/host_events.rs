//! `pilotlight events` and the `events` list, on a workload whose events are known.

use std::{collections::BTreeMap, fs, process::Command, time::SystemTime};

use pilotlight_tests::{Exporter, Process, eventually, run_pilotlight, wait_until, workload};
use serde_json::Value;

const QUIET: &str = "cpu: {enabled: false}\ndrops: {enabled: false}\ndefault_probes: false\n\
                     limits: {cpu: off, cpu_per_core: off}\n";

fn events(arguments: &[&str]) -> Value {
    let program = workload("events_known");
    let common = ["events", "-o", "json", "--cpu-per-core", "off", "-c", program.to_str().unwrap()];
    run_pilotlight(&[&common, arguments].concat()).success().json()
}

/// The counts of a run, by the value of one label.
fn counts(arguments: &[&str], label: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for row in events(arguments)["events"].as_array().unwrap() {
        *counts.entry(row[label].as_str().unwrap_or_default().to_owned()).or_default() +=
            row["count"].as_u64().unwrap();
    }
    counts
}

fn map<const N: usize>(pairs: [(&str, u64); N]) -> BTreeMap<String, u64> {
    pairs.into_iter().map(|(name, count)| (name.to_owned(), count)).collect()
}

fn serve(config: &str) -> (Process, Exporter) {
    let program = Process::spawn(Command::new(workload("events_known")).arg("wait"));
    let exporter = Exporter::start_with(&format!("{QUIET}{config}"), &["--pid", &program.pid().to_string()]);
    (program, exporter)
}

fn round(program: &mut Process, number: u32) {
    program.send_line("go");
    program.wait_for_stdout(&format!("round {number}"));
}

#[test]
fn all_system_calls_are_counted_by_name_and_exclusions_hold() {
    let counts = counts(&["syscalls:*", "!sys_exit_*", "sys_exit_getppid"], "event");
    assert_eq!(counts["syscalls:sys_enter_getppid"], 1000);
    assert_eq!(counts["syscalls:sys_exit_getppid"], 1000);
    assert_eq!(counts["syscalls:sys_enter_pwrite64"], 40);
    assert!(!counts.contains_key("syscalls:sys_exit_pwrite64"), "{counts:?}");
}

#[test]
fn filters_run_on_numbers_and_strings() {
    let cases = [
        ("sys_enter_pwrite64", "count > 30", 10),
        ("sys_enter_pwrite64", "count <= 4 || (count & 1 && !(count < 0x20))", 8),
        ("sys_exit_fchdir", "ret < 0", 3),
        ("sys_enter_chdir", "filename ~ '*.conf'", 2),
        ("sys_enter_chdir", "filename.ustring ~ '/nonexistent/[!a]?l*'", 1),
        ("sys_enter_chdir", "filename != /nonexistent/b.log", 2),
        ("sys_enter_getppid", "comm == events_known && cpu >= 0", 1000),
        ("sys_enter_getppid", "comm == events_know", 0),
        ("raw_syscalls:sys_enter", "id == 110", 1000),
        ("signal_deliver", "sig == 10", 7),
        ("task_rename", "newcomm ~ 'events_*' && oldcomm == 'events_known'", 6),
    ];
    let entry = |(index, (event, filter, _)): (usize, &(&str, &str, u32))| {
        format!("  - {{name: case{index}, match: '{event}', where: \"{filter}\"}}\n")
    };
    let (mut program, exporter) =
        serve(&format!("events:\n{}", cases.iter().enumerate().map(entry).collect::<String>()));
    round(&mut program, 1);
    let metrics = exporter.metrics();
    for (index, (event, filter, expected)) in cases.into_iter().enumerate() {
        let count = metrics.value("pilotlight_events_total", &[("name", &format!("case{index}"))]);
        assert_eq!(count, f64::from(expected), "{event} where {filter}\n{}", exporter.log());
    }
}

#[test]
fn counts_are_split_by_numbers_and_strings() {
    assert_eq!(counts(&["signal_deliver", "--by", "sig"], "field_sig"), map([("10", 7), ("12", 3)]));
    assert_eq!(counts(&["sys_exit_fchdir", "--by", "comm,ret"], "field_ret"), map([("-9", 3), ("0", 2)]));
    assert_eq!(counts(&["sys_enter_getppid", "--by", "pod,cpu,comm"], "comm"), map([("events_known", 1000)]));
    let exec = ["sched_process_exec", "--where", "filename ~ '*/events_known'", "--by", "filename"];
    let (path, count) = counts(&exec, "field_filename").pop_first().unwrap();
    assert!(
        count == 1 && path.len() > 8 && workload("events_known").to_str().unwrap().starts_with(&path),
        "{path}"
    );
}

#[test]
fn values_past_the_series_limit_fold_into_one_series_and_none_is_lost() {
    let (mut program, exporter) = serve("events: [{match: sys_enter_pwrite64, by: [count], max_series: 8}]");
    round(&mut program, 1);
    let metrics = exporter.metrics();
    assert_eq!(metrics.matching("pilotlight_events_total", &[]).len(), 9);
    assert_eq!(metrics.value("pilotlight_events_total", &[("field_count", "8")]), 1.0);
    let overflow =
        [("overflow", "true"), ("name", "sys_enter_pwrite64"), ("event", "syscalls:sys_enter_pwrite64")];
    assert_eq!(metrics.value("pilotlight_events_total", &overflow), 32.0);
}

#[test]
fn all_entries_keep_to_a_fifth_of_limits_series() {
    let mut program = Process::spawn(Command::new(workload("events_known")).arg("wait"));
    let config = QUIET.replace("limits: {", "limits: {series: 100, ")
        + "events: [{match: sys_enter_pwrite64, by: [count]}]";
    let exporter = Exporter::start_with(&config, &["--pid", &program.pid().to_string()]);
    round(&mut program, 1);
    let metrics = exporter.metrics();
    assert_eq!(metrics.matching("pilotlight_events_total", &[]).len(), 21);
    assert_eq!(metrics.value("pilotlight_events_total", &[("overflow", "true")]), 20.0);
}

#[test]
fn stacks_lead_to_the_code_that_caused_the_event() {
    let (mut program, exporter) =
        serve("window: 1s\nevents: [{match: [sys_enter_getpgrp, sys_enter_fchdir], stacks: true}]");
    round(&mut program, 1);
    let profile = || exporter.folded("/debug/pprof/events?since=5m&event=syscalls:sys_enter_getpgrp");
    let stacks = eventually("five stacks", || Some(profile()).filter(|profile| profile.total() >= 5));
    assert_eq!(stacks.total(), 5, "{stacks}");
    assert_eq!(stacks.count(|stack| stack.has_chain(&["main", "run_round", "ask_for_group"])), 5, "{stacks}");
}

#[test]
fn the_weights_of_sampled_stacks_add_up_to_about_the_count() {
    let result = events(&["raw_syscalls:sys_enter", "--where", "id == 110", "--stacks"]);
    let stacks = result["stacks"].as_array().unwrap();
    assert!(
        stacks.iter().all(|stack| stack["stack"].as_str().unwrap().contains("ask_for_parent")),
        "{result}"
    );
    // About 75 of the 1,000 events give a stack, and the sum's standard deviation is 180.
    let weight: u64 = stacks.iter().map(|stack| stack["count"].as_u64().unwrap()).sum();
    assert!((150..2500).contains(&weight), "{result}");
}

#[test]
fn the_command_prints_a_table_and_stacks() {
    let program = workload("events_known");
    let arguments =
        ["events", "sys_enter_getpgrp", "--by", "comm", "--stacks", "-c", program.to_str().unwrap()];
    let output = run_pilotlight(&arguments).success().stdout;
    let row: Vec<_> = output.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[2], row[3]], ["5", "syscalls:sys_enter_getpgrp", "events_known"], "{output}");
    assert!(output.lines().any(|line| line.contains(";ask_for_group;") && line.ends_with(" 5")), "{output}");
}

#[test]
fn a_snapshot_keeps_its_windows_past_the_end_of_the_history() {
    let (mut program, exporter) = serve(
        "window: 1s\nhistory: 2s\nevents: [{name: group, match: sys_enter_getpgrp, stacks: true, snapshot: true}]",
    );
    assert_eq!(exporter.status()["snapshots"], serde_json::json!([]));
    round(&mut program, 1);
    let matched = SystemTime::now();
    wait_until("the snapshot", || exporter.status()["snapshots"][0]["name"] == "group");
    // Each of these answers once a window that covers the next second has closed.
    while matched.elapsed().unwrap().as_secs() < 6 {
        exporter.get("/debug/pprof/events?seconds=1").ok();
    }
    assert_eq!(exporter.folded("/debug/pprof/events?since=10m").total(), 5);
    assert_eq!(exporter.status()["snapshots"].as_array().unwrap().len(), 1);
}

#[test]
fn a_reload_keeps_unchanged_counts_and_a_missing_event_stops_nothing_else() {
    let (mut program, exporter) = serve("events: [{match: sys_enter_getppid}, {match: sys_enter_pwrite64}]");
    round(&mut program, 1);
    exporter.reload(&format!("{QUIET}events: [{{match: sched_wakup}}, {{match: sys_enter_getppid}}]")).ok();
    round(&mut program, 2);
    assert_eq!(exporter.metrics().value("pilotlight_events_total", &[]), 2000.0);
    let status = &exporter.status()["events"];
    assert_eq!([&status[0]["up"], &status[1]["up"]], [false, true]);
    assert!(status[0]["error"].as_str().unwrap().contains("did you mean sched_wakeup"), "{status}");
}

#[test]
fn the_list_shows_fields_and_no_mount_is_made() {
    let mounts = || fs::read_to_string("/proc/self/mounts").unwrap().matches("tracefs").count();
    let before = mounts();
    let listed = run_pilotlight(&["events", "--list", "sched_switch", "-o", "json"]).success().json();
    assert_eq!(listed[0]["event"], "sched:sched_switch");
    assert!(
        listed[0]["fields"].as_array().unwrap().iter().any(|field| field["name"] == "next_pid"),
        "{listed}"
    );
    let (_program, _exporter) = serve("events: [{match: 'sched:*'}]");
    assert_eq!(mounts(), before);
}

#[test]
fn mistakes_are_refused_with_their_place_and_the_near_names() {
    let cases: [(&[&str], &[&str]); 6] = [
        (&["sched_switch", "sched:sched_wakup"], &["pattern 2", "did you mean sched:sched_wakeup"]),
        (&["shed:*"], &["did you mean sched:*"]),
        (
            &["sched_switch", "--where", "prev_pid == 1 && next_pd > 2"],
            &["column 18", "did you mean next_pid"],
        ),
        (&["sched_switch", "--where", "prev_pid = 1"], &["column 10", "write =="]),
        (&["sched_switch", "--where", "prev_comm == 1"], &["column 14", "prev_comm is a string"]),
        (&["sched_switch", "--by", "next_com"], &["did you mean next_comm"]),
    ];
    for (arguments, expected) in cases {
        let error = run_pilotlight(&[&["events", "--timeout", "1"], arguments].concat()).exits_with(2).stderr;
        assert!(expected.iter().all(|part| error.contains(part)), "{arguments:?}: {error}");
    }
}

#[test]
fn check_refuses_a_bad_expression_offline_and_an_unknown_field_on_the_kernel() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let check = |filter: &str, flags: &[&str]| {
        fs::write(&file, format!("events:\n  - match: sched_switch\n    where: {filter}\n{QUIET}")).unwrap();
        run_pilotlight(&[&["check", "--config", file.path().to_str().unwrap()], flags].concat())
    };
    let error = check("prev_pid == (", &["--offline"]).exits_with(2).stderr;
    assert!(error.contains("events[0].where") && error.contains("column 13"), "{error}");
    assert!(check("prev_pd == 1", &[]).exits_with(1).stdout.contains("did you mean prev_pid"));
    assert!(check("prev_pid == 1", &[]).success().stdout.contains("counts sched:sched_switch"));
}
