//! `pilotlight serve` and `check`: windows, history, targets, privileges and signals.

use std::{
    fs,
    net::TcpListener,
    process::Command,
    time::{SystemTime, UNIX_EPOCH},
};

use pilotlight_tests::{
    Exporter, Process, Signal, eventually, pilotlight_binary, run, run_pilotlight, unique_name, wait_until,
};

use crate::path_of;

const HISTORY: &str = "/debug/pprof/profile?since=10m";

fn spin(program: &str, mode: &str) -> Process {
    Process::spawn(Command::new(program).args([mode, "300000"]))
}

#[test]
fn a_75_to_25_split_is_reported_within_sampling_error() {
    let program = spin(&path_of("chain"), "split");
    let exporter =
        Exporter::start_with("window: 1s\ncpu: {frequency: 499}", &["--pid", &program.pid().to_string()]);
    let profile = eventually("1,500 samples", || {
        Some(exporter.folded(HISTORY)).filter(|profile| profile.total() >= 1500)
    });
    let profile = profile.filter(|stack| stack.comm == "chain");
    // Five standard deviations.
    let tolerance = 5.0 * (0.75 * 0.25 / profile.total() as f64).sqrt();
    for (function, expected) in [("three_quarters", 0.75), ("one_quarter", 0.25)] {
        let share =
            profile.share(|stack| stack.has_chain(&["_start", "main", "outer", "inner", "split", function]));
        assert!((share - expected).abs() < tolerance, "{function}: {share}\n{profile}");
    }
    let metrics = exporter.metrics();
    let samples = |stack| metrics.value("pilotlight_cpu_samples_total", &[("stack", stack)]);
    assert!(samples("complete") >= 1500.0 && samples("truncated") < samples("complete") / 100.0);
}

#[test]
fn samples_add_up_to_the_cpu_time_that_the_program_used() {
    let mut program = Process::spawn(Command::new(path_of("chain")).args(["wait", "3000"]));
    let exporter =
        Exporter::start_with("window: 1s\ncpu: {frequency: 499}", &["--pid", &program.pid().to_string()]);
    program.send_line("");
    program.wait();
    let ended = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    wait_until("the last window", || exporter.status()["history"]["until"].as_f64() > Some(ended));
    let skipped =
        exporter.metrics().value("pilotlight_lost_total", &[("source", "cpu"), ("reason", "skipped")]);
    let samples = exporter.folded(HISTORY).total() as f64;
    assert!(
        samples < 3.0 * 499.0 * 1.15 && samples + skipped > 3.0 * 499.0 * 0.85,
        "{samples} samples, {skipped} skipped"
    );
}

#[test]
fn the_history_is_bounded_and_answers_for_a_range() {
    let mut program = spin(&path_of("chain"), "plain");
    let exporter = Exporter::start_with(
        "window: 1s\nhistory: 4s\ncpu: {frequency: 199}",
        &["--pid", &program.pid().to_string()],
    );
    let first = eventually("a window", || exporter.status()["history"]["from"].as_f64());
    wait_until("eviction", || exporter.status()["history"]["from"].as_f64() > Some(first + 1.5));
    let kept = exporter.metrics().value("pilotlight_history_seconds", &[]);
    assert!((3.9..5.1).contains(&kept), "{kept}");
    program.stop(Signal::SIGKILL);
    let until = exporter.status()["history"]["until"].as_f64().unwrap();
    let range = |from: f64, until: f64| {
        exporter.folded(&format!("/debug/pprof/profile?from={from:.0}&until={until:.0}")).total()
    };
    assert!(range(until - 2.0, until) > 0);
    assert_eq!(range(first - 60.0, first - 1.0), 0);
    assert_eq!(exporter.folded("/debug/pprof/profile?seconds=1").total(), 0);
}

#[test]
fn values_of_one_filter_are_alternatives_and_different_filters_all_hold() {
    let directory = tempfile::tempdir().unwrap();
    let names = ["a", "b", "c"].map(unique_name);
    let paths = names.each_ref().map(|name| directory.path().join(name).display().to_string());
    for path in &paths {
        fs::copy(path_of("chain"), path).unwrap();
    }
    let _stranger = spin(&paths[0], "split");
    let script = format!("read go; for program in {}; do $program plain 400; done", paths.join(" "));
    let mut parent = Process::spawn(Command::new("sh").args(["-c", &script]));
    let config = format!(
        "window: 1s\ncpu: {{frequency: 199}}\ntargets: {{pids: [{}], comms: [{}, {}]}}",
        parent.pid(),
        names[0],
        names[1]
    );
    let exporter = Exporter::start(&config);
    parent.send_line("");
    parent.wait();
    exporter.folded("/debug/pprof/profile?seconds=2");
    let profile = exporter.folded(HISTORY);
    let seen = names.each_ref().map(|name| profile.count(|stack| stack.comm == *name) > 0);
    assert_eq!((seen, profile.count(|stack| stack.has("split"))), ([true, true, false], 0), "{profile}");
}

#[test]
fn sigint_and_sigterm_end_it_cleanly() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut exporter = Exporter::start_with("", &["--comm", &unique_name("no")]);
        exporter.get("/-/healthy").ok();
        assert_eq!(exporter.status()["cpu"]["frequency"], 19);
        exporter.stop(signal).success();
    }
}

#[test]
fn a_port_in_use_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap();
    let refused =
        run_pilotlight(&["serve", "--comm", "none", "--listen", &address.to_string()]).exits_with(1);
    assert!(refused.stderr.contains(&format!("port {} is in use", address.port())), "{}", refused.stderr);
}

#[test]
fn missing_privilege_is_named() {
    let without = |capabilities: &str, arguments: &[&str]| {
        run(Command::new("setpriv")
            .args(["--bounding-set", capabilities])
            .arg(pilotlight_binary())
            .args(arguments))
    };
    let refused = without("-all", &["serve", "--comm", "none"]).exits_with(1);
    assert!(refused.stderr.contains("CAP_BPF and CAP_PERFMON"), "{}", refused.stderr);
    assert!(without("-all", &["check"]).exits_with(1).stdout.contains("CAP_BPF"));
    without("-all", &["check", "--offline"]).success();
    assert!(without("-sys_ptrace", &["check"]).stdout.contains("CAP_SYS_PTRACE"));
}

#[test]
fn a_bad_reload_leaves_the_old_config_running_and_shows_in_a_metric() {
    let exporter = Exporter::start_with("", &["--comm", &unique_name("no"), "--watch-config"]);
    let successful = || exporter.metrics().value("pilotlight_config_last_reload_successful", &[]);
    fs::write(exporter.config_path(), "windwo: 5s").unwrap();
    wait_until("the changed file to be refused", || successful() == 0.0);
    assert!(exporter.status()["config"]["error"].as_str().unwrap().contains("window"));
    exporter.get("/-/ready").ok();
    exporter.reload("window: 5s").ok();
    assert_eq!(successful(), 1.0);
    exporter.process.signal(Signal::SIGHUP);
    wait_until("the warning", || {
        exporter.log().matches("a change of window takes effect only at a restart").count() >= 2
    });
}
