//! `pilotlight serve` and `check`: windows, history, targets, privileges and signals.

use std::{fs, net::TcpListener, process::Command};

use pilotlight_tests::{
    Exporter, Process, Signal, copy_program, eventually, pilotlight_binary, run, run_pilotlight, unique_name,
    wait_until,
};

use crate::{
    path_of,
    watched::{HISTORY, Watched, unix_now},
};

#[test]
fn a_75_to_25_split_is_reported_within_sampling_error() {
    let mut watched = Watched::start("cpu: {frequency: 999}");
    let profile = eventually("1,500 samples", || {
        watched.run(&format!("{} split 800", path_of("chain")));
        Some(watched.settled().filter(|stack| stack.comm == "chain"))
            .filter(|profile| profile.total() >= 1500)
    });
    // Five standard deviations.
    let tolerance = 5.0 * (0.75 * 0.25 / profile.total() as f64).sqrt();
    for (function, expected) in [("three_quarters", 0.75), ("one_quarter", 0.25)] {
        let share =
            profile.share(|stack| stack.has_chain(&["_start", "main", "outer", "inner", "split", function]));
        assert!((share - expected).abs() < tolerance, "{function}: {share}\n{profile}");
    }
    let metrics = watched.exporter.metrics();
    let samples = |stack| metrics.value("pilotlight_cpu_samples_total", &[("stack", stack)]);
    assert!(samples("complete") >= 1500.0 && samples("truncated") < samples("complete") / 100.0);
}

#[test]
fn the_history_is_bounded_and_answers_for_a_range() {
    let mut watched = Watched::start("history: 2s\ncpu: {frequency: 499}");
    let burst = |watched: &mut Watched| {
        let from = unix_now();
        watched.run(&format!("{} plain 100", path_of("chain")));
        let until = unix_now();
        watched.wait_for_the_window_to_close();
        (from, until)
    };
    let samples = |watched: &Watched, (from, until): (f64, f64)| {
        watched.exporter.folded(&format!("/debug/pprof/profile?from={from}&until={until}")).total()
    };
    // On a busy machine a burst may have left the history before it is asked for.
    let seen_burst = |watched: &mut Watched| {
        eventually("a burst in its range", || {
            Some(burst(watched)).filter(|&range| samples(watched, range) > 0)
        })
    };
    let early = seen_burst(&mut watched);
    wait_until("eviction", || watched.exporter.status()["history"]["from"].as_f64() > Some(early.1));
    // The history and at most one window more.
    let kept = watched.exporter.metrics().value("pilotlight_history_seconds", &[]);
    assert!((1.9..2.6).contains(&kept), "{kept}");
    seen_burst(&mut watched);
    assert_eq!(samples(&watched, early), 0);
    assert_eq!(watched.exporter.folded("/debug/pprof/profile?seconds=0.5").total(), 0);
}

#[test]
fn values_of_one_filter_are_alternatives_and_different_filters_all_hold() {
    let directory = tempfile::tempdir().unwrap();
    let names = ["a", "b", "c"].map(unique_name);
    let paths = names.each_ref().map(|name| directory.path().join(name).display().to_string());
    for path in &paths {
        copy_program(path_of("chain"), path);
    }
    let script = format!("read go; for program in {}; do $program plain 100; done", paths.join(" "));
    let mut parent = Process::spawn(Command::new("sh").args(["-c", &script]));
    let config = format!(
        "window: 500ms\ncpu: {{frequency: 499}}\ntargets: {{pids: [{}], comms: [{}, {}]}}",
        parent.pid(),
        names[0],
        names[1]
    );
    let exporter = Exporter::start(&config);
    run(Command::new(&paths[0]).args(["split", "100"])).success();
    parent.send_line("");
    parent.wait();
    let ended = unix_now();
    exporter.await_windows(ended);
    let profile = exporter.folded(HISTORY);
    let seen = names.each_ref().map(|name| profile.count(|stack| stack.comm == *name) > 0);
    assert_eq!((seen, profile.count(|stack| stack.has("split"))), ([true, true, false], 0), "{profile}");
}

#[test]
fn samples_add_up_to_the_cpu_time_that_the_program_used() {
    let mut watched = Watched::start("cpu: {frequency: 999}");
    watched.run(&format!("{} plain 1000", path_of("chain")));
    let (samples, skipped) = (watched.settled().total() as f64, watched.lost("cpu", "skipped"));
    assert!(
        samples < 999.0 * 1.15 && samples + skipped > 999.0 * 0.85,
        "{samples} samples, {skipped} skipped"
    );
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
}

#[test]
fn sighup_reads_the_file_again() {
    let exporter = Exporter::start_with("", &["--comm", &unique_name("no")]);
    for (config, successful) in [("windwo: 5s", 0.0), ("window: 5s", 1.0)] {
        fs::write(exporter.config_path(), config).unwrap();
        exporter.process.signal(Signal::SIGHUP);
        wait_until("the reload", || {
            exporter.metrics().value("pilotlight_config_last_reload_successful", &[]) == successful
        });
    }
}
