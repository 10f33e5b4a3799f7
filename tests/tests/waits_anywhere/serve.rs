//! `/debug/pprof/offcpu`.

use std::{fs, process::Command, time::SystemTime};

use pilotlight_tests::{Exporter, Process, eventually, wait_until};

use super::rig::*;

/// Whether the exporter has a program on the scheduler's tracepoint.
fn hooks_switches(exporter: &Exporter) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", exporter.process.pid())).unwrap().flatten();
    let mut about = descriptors.filter_map(|descriptor| fs::read_to_string(descriptor.path()).ok());
    about.any(|text| text.contains("tp_name:\tirq_work_entry"))
}

#[test]
fn a_wait_that_still_lasts_counts_in_every_window() {
    let waits = Waits::start(0.0, &["deadlock"]);
    let exporter = Exporter::start_with("window: 2s\noffcpu: {enabled: true}", &["--pid", &waits.pid()]);
    let now = || exporter.status()["history"]["until"].as_f64();
    let stuck = |from: f64, until: f64| {
        let profile = exporter.folded(&format!("/debug/pprof/offcpu?state=sleep&from={from}&until={until}"));
        profile.count(|stack| stack.has_chain(&["deadlock", "do_syscall_64_[k]"])) as f64 / 1e9
    };
    // The first stacks may be late, while symbols are read.
    let first = eventually("the stack", || now().filter(|&until| stuck(0.0, until) > 0.0)) + 2.0;
    wait_until("three more windows", || now().unwrap() > first + 5.9);
    for start in [0.0, 2.0, 4.0].map(|offset| first + offset) {
        assert_near("three threads in one window", stuck(start + 0.5, start + 1.5), 3.0 * 2.0, 0.01);
    }
    let captured = exporter.folded("/debug/pprof/offcpu?seconds=1.5").count(|stack| stack.has("deadlock"));
    assert_near("three threads in a capture", captured as f64 / 1e9, 3.0 * 1.5, 0.01);
    assert_eq!(exporter.metrics().sum("pilotlight_lost_total", &[("source", "offcpu")]), 0.0);
}

#[test]
fn a_wait_that_has_just_begun_keeps_its_stack_while_requests_for_other_processes_come_and_go() {
    let [mut reader, other] = [(); 2].map(|()| Process::spawn(&mut Command::new("cat")));
    let [own, other] = [&reader, &other].map(|process| process.pid().to_string());
    let exporter =
        Exporter::start_with("window: 100ms\noffcpu: {enabled: true}", &["--pid", &own, "--pid", &other]);
    let await_windows = |seconds: f64| {
        let until = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() + seconds;
        exporter.await_windows(until);
        until
    };
    await_windows(1.0);
    reader.send_line("the next wait begins now");
    await_windows(0.01);
    exporter.get(&format!("/debug/pprof/offcpu?seconds=0.3&pid={other}")).ok();
    let [from, until] = [1.0; 2].map(await_windows);
    let profile = exporter.folded(&format!("/debug/pprof/offcpu?state=sleep&from={from}&until={until}"));
    let all = profile.count(|_| true);
    assert!(all > 0 && profile.count(|stack| stack.has("do_syscall_64_[k]")) == all, "{profile}");
}

#[test]
fn it_is_off_by_default_and_a_request_switches_it_on_for_one_process() {
    let (mut wanted, mut other) =
        (Waits::start(600.0, &["take_nap"]), Waits::start(600.0, &["take_long_nap"]));
    let stranger = Waits::start(0.0, &[]);
    [&mut wanted, &mut other].into_iter().for_each(Waits::begin);
    let exporter = Exporter::start_with("window: 1s", &["--pid", &wanted.pid(), "--pid", &other.pid()]);
    assert!(!hooks_switches(&exporter));
    let of = |waits: &Waits| exporter.folded(&format!("/debug/pprof/offcpu?seconds=2&pid={}", waits.pid()));
    let profile = of(&wanted);
    assert_near("the naps", profile.count(|stack| stack.has("take_nap")) as f64 / 1e9, 2.0, 0.6);
    wait_until("the hook to go", || !hooks_switches(&exporter));
    let kept = exporter.folded("/debug/pprof/offcpu?since=5m");
    assert!(
        kept.count(|stack| stack.has("take_nap")) > 0 && kept.count(|stack| stack.has("take_long_nap")) == 0,
        "{kept}"
    );

    for (query, cause) in [
        ("offcpu?seconds=1", "profiling is off"),
        (&format!("offcpu?seconds=1&pid={}", stranger.pid()), "not among this exporter's targets"),
        ("offcpu?seconds=1&pid=4194304", "no process has"),
        ("profile?seconds=1&pid=1", "only /debug"),
    ] {
        let refused = exporter.get(&format!("/debug/pprof/{query}"));
        assert!(refused.status == 400 && refused.text().contains(cause), "{}", refused.text());
    }

    exporter.reload("window: 1s\noffcpu: {enabled: true}").ok();
    assert!(hooks_switches(&exporter));
    assert!(exporter.folded("/debug/pprof/offcpu?seconds=1").count(|stack| stack.has("take_long_nap")) > 0);
    exporter.reload("window: 1s").ok();
    assert!(!hooks_switches(&exporter));
}
