//! `pilotlight profile cpu`, and what all one-shot commands share.

use std::process::Command;

use pilotlight_tests::{Finished, Folded, pilotlight_binary, run, run_pilotlight, unique_name};

use crate::{FREQUENCY, assert_share, path_of, profile_with};

const READS_RANDOM: &str = "dd if=/dev/urandom of=/dev/null bs=64k count=1500 status=none";

fn split(flags: &[&str]) -> Finished {
    let command = format!("{} split 200", path_of("chain"));
    run_pilotlight(&[&["profile", "cpu", "-F", FREQUENCY, "-c", &command], flags].concat()).success()
}

#[test]
fn the_default_output_is_a_table_with_frames_root_first_and_the_hottest_last() {
    let output = split(&[]).stdout;
    let header: Vec<_> = output.lines().next().unwrap().split_whitespace().collect();
    assert_eq!(header, ["RUNTIME.CONTAINERNAME", "PID", "COMM", "COUNT"]);
    let rows = output
        .lines()
        .skip(1)
        .filter(|line| line.split_whitespace().count() >= 3 && line.contains(" chain "));
    let counts: Vec<u64> = rows.map(|row| row.split_whitespace().last().unwrap().parse().unwrap()).collect();
    assert!(counts.len() >= 2 && counts.is_sorted(), "{output}");
    let last: Vec<_> = output.rsplit_once(" chain ").unwrap().1.lines().skip(1).map(str::trim).collect();
    assert_eq!(
        (last[0], &last[last.len() - 5..]),
        ("_start", &["main", "outer", "inner", "split", "three_quarters"][..])
    );
}

#[test]
fn columns_without_count_print_no_frames() {
    let output = split(&["-o", "columns=comm,context"]).stdout;
    assert!(
        output.starts_with("COMM ")
            && output.lines().last().unwrap().split_whitespace().eq(["chain", "task"]),
        "{output}"
    );
    assert!(!output.contains("main"), "{output}");
}

#[test]
fn json_report_and_svg_show_the_split() {
    let stacks = split(&["-o", "json"]).json();
    let hottest = stacks.as_array().unwrap().last().unwrap();
    assert_eq!(hottest["user_stack"].as_array().unwrap().last().unwrap(), "three_quarters");
    assert!(hottest["pid"].is_u64() && hottest["comm"] == "chain" && hottest["service_name"] != "");

    let report = split(&["-o", "report", "--binary", &path_of("chain")]).stdout;
    let row = report.lines().find(|line| line.ends_with("three_quarters  (chain)")).unwrap();
    let total: f64 = row.split_whitespace().nth(2).unwrap().trim_end_matches('%').parse().unwrap();
    assert!(
        (60.0..90.0).contains(&total) && report.contains("called by") && !report.contains("/libc.so"),
        "{report}"
    );

    let svg = split(&["-o", "svg"]).stdout;
    assert!(svg.contains("<svg") && svg.contains("three_quarters") && svg.contains("<script"));
}

#[test]
fn kernel_and_user_frames_can_be_had_apart() {
    let kernel = profile_with(READS_RANDOM, &["-K"]);
    assert_share("-K", &kernel, 0.9, |stack| {
        stack.has("vfs_read_[k]") && stack.frames.iter().all(|frame| frame.ends_with("_[k]"))
    });
    let user = profile_with(READS_RANDOM, &["-U"]);
    assert_share("-U", &user, 0.97, |stack| stack.has("_start") && !stack.leaf().ends_with("_[k]"));
}

#[test]
fn a_filter_that_matched_nothing_says_so() {
    let name = unique_name("no");
    for flag in ["--comm", "--podname", "--cgroup"] {
        let finished =
            run_pilotlight(&["profile", "cpu", flag, &name, "--timeout", "0.5", "-o", "folded"]).success();
        assert!(finished.stderr.contains(&format!("matched {flag} {name}")), "{}", finished.stderr);
        assert_eq!(Folded::parse(&finished.stdout).total(), 0);
    }
}

#[test]
fn mistakes_are_named_with_their_fix() {
    let cases: [(&[&str], i32, &str); 6] = [
        (&["-o", "columns=k8s.pods"], 2, "k8s.node, k8s.namespace, k8s.pod, k8s.container, pid, comm, count"),
        (&["-o", "jsno"], 2, "did you mean json"),
        (&["--frequency", "0"], 2, "from 1 to"),
        (&["--runtimes", "dokcer", "--containername", "a"], 2, "--runtimes: unknown runtime"),
        (&["--pid", "4194303"], 1, "no process has the PID 4194303"),
        (&["-c", "no-such-program"], 1, "no-such-program: no such program"),
    ];
    for (flags, code, message) in cases {
        let stderr = run_pilotlight(&[&["profile", "cpu"], flags].concat()).exits_with(code).stderr;
        assert!(stderr.contains(message), "{stderr}");
    }
}

#[test]
fn a_terminal_gets_progress_and_never_binary_output() {
    let on_terminal = |flags: &str| {
        let command = format!("{} profile cpu --pid $$ --timeout 1.5 {flags}", pilotlight_binary().display());
        run(Command::new("script").env("TERM", "xterm").args(["-qec", &command, "/dev/null"]))
    };
    assert!(on_terminal("-o pprof").exits_with(2).stdout.contains("send it to a file"));
    assert!(on_terminal("-o folded").success().stdout.contains(" samples\u{20}"));
}
