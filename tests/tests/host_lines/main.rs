//! `pilotlight lines` on programs whose control flow is known.

mod debug_files;
mod report;

use std::{fs, process::Command};

use pilotlight_tests::{Finished, checkout, pilotlight, private_workload, run, run_pilotlight, workload};
use report::{Report, calls, number};
use serde_json::Value;

const SLEEP_NS: u64 = 4_000_000;

fn lines(build: &str, function: &str, mode: &str, flags: &[&str]) -> Command {
    let program = private_workload(build);
    let (path, command) = (program.to_str().unwrap(), format!("{} {mode}", program.display()));
    let mut lines = pilotlight(&["lines", path, function, "--cpu-per-core", "off", "-c", &command]);
    lines.args(flags).env_remove("DEBUGINFOD_URLS");
    lines
}

fn timed(build: &str, function: &str, mode: &str) -> (Report, Finished) {
    let finished = run(&mut lines(build, function, mode, &["-o", "json"])).success();
    (Report(finished.json()), finished)
}

/// A figure that the workload printed.
fn printed(finished: &Finished, name: &str) -> i64 {
    finished.stderr.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
}

/// The line whose source ends in a mark such as `@sleep`.
#[track_caller]
fn marked<'a>(report: &'a Report, mark: &str) -> &'a Value {
    let has_mark = |line: &&Value| {
        let source = fs::read_to_string(line["file"].as_str().unwrap()).unwrap_or_default();
        source.lines().nth(number(line, "line") as usize - 1).is_some_and(|text| text.ends_with(mark))
    };
    report.lines().iter().find(has_mark).unwrap_or_else(|| panic!("no line is marked {mark}: {report}"))
}

fn count(report: &Report, mark: &str) -> u64 {
    number(marked(report, mark), "count")
}

#[test]
fn the_line_that_sleeps_is_found_and_a_branch_shows_as_8_and_4() {
    for build in ["lines_O0", "lines_O2", "lines_clang", "lines_rust"] {
        let (report, finished) = timed(build, "work", "work");
        assert_eq!(report.calls(), 12, "{build}: {report}");
        report.assert_balanced();
        let sleep = marked(&report, "@sleep");
        let whole_call = printed(&finished, "took") as u64 / 12;
        assert!((SLEEP_NS * 99 / 100..=whole_call).contains(&number(sleep, "avg_ns")), "{build}: {report}");
        assert!(number(sleep, "max_ns") >= number(sleep, "avg_ns"));
        assert_eq!(report.costliest(), sleep, "{build}");
        assert_eq!(
            ["@sleep", "@often", "@seldom"].map(|mark| count(&report, mark)),
            [12, 8, 4],
            "{build}: {report}"
        );
        assert!(report.lines().iter().any(|line| report.ways_out(line) == [4, 8]), "{build}: {report}");
    }
}

#[test]
fn inlined_callees_loops_and_cold_parts_are_billed_to_their_lines() {
    let (report, _) = timed("lines_O2", "work", "work");
    assert_eq!(["@inlined", "@loop", "@cold"].map(|mark| count(&report, mark)), [12, 36, 1], "{report}");
    assert!(calls(marked(&report, "@inlined"), "getppid"), "{report}");
    assert!(marked(&report, "@cold")["place"].as_str().unwrap().starts_with(".cold+"), "{report}");
    assert!(
        report
            .lines()
            .iter()
            .all(|line| number(line, "line") > number(marked(&report, "@branch"), "line") - 3)
    );
}

#[test]
fn threads_that_sleep_in_the_function_are_told_apart() {
    let (report, _) = timed("lines_O2", "work", "threads");
    report.assert_balanced();
    assert_eq!([report.calls(), count(&report, "@often"), count(&report, "@seldom")], [48, 32, 16]);
    assert!(number(marked(&report, "@sleep"), "avg_ns") > SLEEP_NS * 99 / 100, "{report}");
}

#[test]
fn a_recursive_line_includes_the_calls_below_it() {
    for (build, function, chains) in [("lines_O0", "descend", 3), ("lines_go", "main.descend", 8)] {
        let (report, _) = timed(build, function, "descend");
        report.assert_balanced();
        let counts = [report.calls(), count(&report, "@recurse"), count(&report, "@bottom")];
        assert_eq!(counts, [101 * chains, 100 * chains, chains], "{build}: {report}");
        assert!(number(marked(&report, "@recurse"), "avg_ns") > SLEEP_NS / 2, "{build}: {report}");
    }
}

#[test]
fn calls_that_a_longjmp_ends_are_unfinished_and_disturb_no_others() {
    let (report, _) = timed("lines_O0", "jump_out", "jump_out");
    assert_eq!([report.calls(), number(&report.0, "unfinished"), count(&report, "@returned")], [21, 20, 1]);
}

#[test]
fn a_loop_at_the_entry_is_no_new_call_and_a_conditional_tail_call_is_an_exit() {
    let (report, _) = timed("lines_split", "count_down", "odd_code");
    report.assert_balanced();
    assert_eq!([report.calls(), number(&report.lines()[0], "count")], [12, 60], "{report}");
    assert_eq!(report.ways_out(report.calling("note_often (tail call")), [4, 8], "{report}");
}

#[test]
fn a_refused_address_is_reported_and_the_rest_still_run() {
    let (report, _) = timed("lines_split", "refused", "odd_code");
    report.assert_balanced();
    assert_eq!(report.calls(), 12);
    assert_eq!([&report.0["refused"][0]["place"], &report.0["refused"][0]["moved_to"]], ["+0x4", "+0x5"]);
    assert_eq!(timed("lines_split", "locked", "odd_code").0.calls(), 12);
}

#[test]
fn the_probed_program_computes_what_it_does_alone() {
    for (function, mode) in [("work", "work"), ("quick", "quick"), ("count_down", "odd_code")] {
        let alone = run(Command::new(private_workload("lines_O2")).arg(mode)).success();
        assert_eq!(printed(&timed("lines_O2", function, mode).1, "checksum"), printed(&alone, "checksum"));
    }
}

#[test]
fn the_text_shows_the_source_and_graphviz_reads_the_graph() {
    let text = run(&mut lines("lines_O2", "work", "work", &[])).success().stdout;
    let costliest: Vec<_> = text.lines().filter(|line| line.contains(" > ")).collect();
    assert!(text.starts_with("work: 12 calls") && costliest[0].contains("usleep(4000);"), "{text}");
    assert!(text.contains("return (12)") && text.contains("A probe cost about"), "{text}");

    let graph = tempfile::NamedTempFile::new().unwrap();
    fs::write(&graph, run(&mut lines("lines_O2", "work", "work", &["-o", "dot"])).success().stdout).unwrap();
    let laid_out = run(Command::new("dot").arg("-Tplain").arg(graph.path())).success().stdout;
    assert!(laid_out.lines().any(|line| line.starts_with("edge") && line.contains(" return ")), "{laid_out}");
    assert!(laid_out.contains("usleep(4000);"), "{laid_out}");
}

#[test]
fn the_list_names_the_lines_and_finds_moved_sources() {
    let folder = tempfile::tempdir().unwrap();
    let source = fs::read_to_string(checkout().join("tests/workloads/lines.c")).unwrap();
    fs::write(folder.path().join("lines.c"), source.replace("@sleep", "moved \x1b[2J")).unwrap();
    let (program, folder) = (workload("lines_O0"), folder.path().to_str().unwrap());
    let list =
        run_pilotlight(&["lines", program.to_str().unwrap(), "work", "--list", "--source", folder]).success();
    assert!(list.stdout.contains("usleep(4000); // moved \u{fffd}[2J"), "{}", list.stdout);
}

#[test]
fn what_cannot_be_timed_is_refused_with_the_cause() {
    let program = workload("lines_O2");
    let program = program.to_str().unwrap();
    let has_kprobes = fs::exists("/sys/bus/event_source/devices/kprobe").unwrap();
    let cases = [
        (program, "only_inlined", "exists only inlined in", "that holds it: work"),
        (program, "wrok", "has no function wrok", "did you mean work?"),
        ("/etc/passwd", "main", "not an ELF file", "module:NAME"),
        ("kernel", "net_rx_acton", "kernel", if has_kprobes { "net_rx_action" } else { "has no kprobes" }),
    ];
    for (target, function, cause, hint) in cases {
        let error = run_pilotlight(&["lines", target, function, "--timeout", "1"]).exits_with(1).stderr;
        assert!(error.contains(cause) && error.contains(hint), "{error}");
    }
}

mod alone {
    use super::*;

    #[test]
    fn the_probes_own_time_is_measured_and_taken_off() {
        let (report, finished) = timed("lines_O0", "quick", "quick");
        let (cost, took) = (number(&report.0, "probe_cost_ns"), printed(&finished, "took") as u64);
        let reported: u64 =
            report.lines().iter().map(|line| number(line, "count") * number(line, "avg_ns")).sum();
        // Each line holds at least one probe, whose time the workload's own clock includes.
        let least_taken_off = 2000 * report.lines().len() as u64 * cost / 2;
        assert!(cost > 0 && reported + least_taken_off < took, "of {took} ns: {report}");
    }
}
