//! Softirqs on PREEMPT_RT, where they run in tasks and can be preempted.

#[allow(dead_code)]
#[path = "receive_anywhere/rig.rs"]
mod rig;

use std::{
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use nix::{time::ClockId, unistd::gettid};
use pilotlight_tests::{Exporter, FoldedStack, assert_in_guest, eventually, sh};
use rig::*;

const ADDRESS: &str = "127.0.0.1:7009";

/// Sends from CPU 1 for a while, and returns the CPU seconds that this took. The sender runs NET_RX itself.
fn send_for(length: Duration) -> f64 {
    pin(1);
    let cpu_time = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let (socket, start, before) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Instant::now(), cpu_time());
    while start.elapsed() < length {
        socket.send_to(b"x", ADDRESS).unwrap();
    }
    (cpu_time() - before).as_secs_f64()
}

#[test]
fn softirq_samples_are_no_tasks_and_the_busy_time_leaves_out_preemption() {
    assert_in_guest();
    assert_eq!(sh("cat /sys/kernel/realtime").trim(), "1");
    let exporter = Exporter::start(
        "window: 1s\ncpu: {frequency: 49, source_lines: false}\nlimits: {cpu: off, cpu_per_core: off}",
    );
    let _receiver = Receiver::start(ADDRESS, "sleep", "0");

    let first = exporter.metrics();
    let sent_for = thread::scope(|scope| {
        let sender = scope.spawn(|| send_for(Duration::from_secs(5)));
        // This thread takes three quarters of the sender's CPU, mostly in the middle of a softirq.
        pin(1);
        sh(&format!("chrt --fifo --reset-on-fork --pid 50 {}", gettid()));
        while !sender.is_finished() {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(30) {}
            thread::sleep(Duration::from_millis(10));
        }
        sender.join().unwrap()
    });
    let last = exporter.metrics();
    let busy = last.value(BUSY, &[("cpu", "1")]) - first.value(BUSY, &[("cpu", "1")]);
    let in_calls = last.histogram(DURATIONS, &[]).sum - first.histogram(DURATIONS, &[]).sum;
    let figures = format!("{busy} s busy and {in_calls} s in calls, of a sender that ran {sent_for} s");
    println!("{figures}");
    assert!((0.6 * sent_for..1.1 * sent_for).contains(&busy) && in_calls > 1.5 * sent_for, "{figures}");
    assert!(last.histogram(WAITS, &[]).count > first.histogram(WAITS, &[]).count + 100.0);

    let samples = |context| exporter.folded(&format!("/debug/pprof/profile?since=5m&context={context}"));
    let receives = |stack: &FoldedStack| stack.has("net_rx_action_[k]");
    eventually("samples of the softirq", || (samples("softirq").count(receives) >= 17).then_some(()));
    let tasks = samples("task");
    assert!(tasks.total() >= 17 && tasks.count(receives) == 0, "{tasks}");
}
