//! The timing of the receive path in the guests, with what only a guest may do.

mod receive_anywhere;

use pilotlight_tests::{Exporter, Undo, assert_in_guest, eventually, sh, wait_until};
use receive_anywhere::rig::*;

#[test]
fn the_setting_for_busy_polling_brings_its_programs_before_any_packet() {
    assert_in_guest();
    let exporter = Exporter::start(EXACT);
    assert_eq!(attached(&exporter).len(), 3);
    let _undo = Undo::shell("sysctl -qw net.core.busy_poll=0");
    sh("sysctl -qw net.core.busy_poll=50");
    wait_until("the programs", || attached(&exporter).contains(&"napi_poll".to_owned()));
    assert_eq!(exporter.metrics().value("pilotlight_coverage_ratio", &[("name", "busy_poll")]), 1.0);
}

#[test]
fn the_samples_of_a_napi_thread_are_among_those_of_softirqs_under_its_own_name() {
    assert_in_guest();
    let exporter = Exporter::start("window: 1s\ncpu: {frequency: 97, source_lines: false}");
    let mut link = Link::create("sleep");
    link.thread();
    let of_thread = |context| {
        let profile = exporter.folded(&format!("/debug/pprof/profile?since=5m&context={context}"));
        profile.filter(|stack| stack.has("napi_threaded_poll_[k]"))
    };
    let profile = eventually("samples of the thread", || {
        link.burst(&exporter, 100);
        Some(of_thread("softirq")).filter(|profile| profile.total() >= 5)
    });
    assert_eq!(profile.share(|stack| stack.comm.starts_with("napi/")), 1.0, "{profile}");
    assert_eq!(of_thread("task").total(), 0);
}
