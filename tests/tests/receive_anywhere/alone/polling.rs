//! Receive work outside the softirq. Each test switches it on after the exporter has started.

use std::{fs, process::Command};

use pilotlight_tests::{Exporter, run, sh, wait_until, workload};

use crate::receive_anywhere::rig::*;

const PACKETS: u32 = 200;

/// The scheduler's account of a thread, which is not the one that the exporter reads.
fn cpu_seconds(pid: u32) -> f64 {
    let account = fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
    account.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

fn polled_packets() -> f64 {
    sh("nstat -asz TcpExtBusyPollRxPackets")
        .lines()
        .last()
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

fn await_polling_programs(link: &mut Link, exporter: &Exporter) {
    wait_until("the programs", || {
        link.burst(exporter, 20);
        attached(exporter).contains(&"napi_gro_receive_entry".to_owned())
    });
}

#[test]
fn a_napi_threads_time_goes_to_its_cpu_and_a_softirq_inside_it_counts_once() {
    let exporter = Exporter::start(EXACT);
    let mut link = Link::create("sleep");
    let (thread, _) = link.thread();
    wait_until("the thread to be found", || {
        let burst = link.burst(&exporter, 50);
        burst.busy_on_1 > 0.5 * burst.received.filter_seconds
    });
    // Steered to the thread's own CPU, a packet reaches its socket in a softirq that the thread runs.
    for steering in ["0", "2"] {
        link.set("queues/rx-0/rps_cpus", steering);
        let (before, runs) = (cpu_seconds(thread), softirqs());
        let burst = link.burst(&exporter, PACKETS);
        let (ran, filter) = (cpu_seconds(thread) - before, burst.received.filter_seconds);
        println!("steering {steering}: the thread ran {ran} s; {burst:?}");
        assert!(steering == "0" || softirqs() - runs > f64::from(PACKETS / 2));
        // The exporter's account moves in steps of 10 ms.
        let truth = 0.9 * ran.min(filter) - 0.02..ran.max(filter) + 0.5 * filter;
        assert!(truth.contains(&burst.busy_on_1), "steering {steering}: {burst:?} against {truth:?}");
    }
    assert_eq!(attached(&exporter).len(), 3);
}

#[test]
fn busy_polling_counts_while_it_receives_and_not_while_it_spins() {
    let exporter = Exporter::start(EXACT);
    let mut link = Link::create("spin");
    await_polling_programs(&mut link, &exporter);
    let before = polled_packets();
    let burst = link.burst(&exporter, PACKETS);
    let (polled, Received { filter_seconds, cpu_seconds, .. }) = (polled_packets() - before, burst.received);
    println!("{polled} packets polled; {burst:?}");
    assert!(polled > f64::from(PACKETS / 2) && cpu_seconds > 3.0 * filter_seconds, "{polled} {burst:?}");
    assert!(burst.busy > 0.9 * filter_seconds, "{burst:?}");
    // The rest of a packet's way takes time too, above all in a guest, but far less than the spinning.
    let most = filter_seconds + 0.25 * (cpu_seconds - filter_seconds);
    assert!((0.4 * filter_seconds..most).contains(&burst.busy_on_1), "{burst:?}");
}

#[test]
fn polls_that_find_their_packets_at_once_count_too() {
    let exporter = Exporter::start(EXACT);
    let mut link = Link::create("defer");
    link.set("napi_defer_hard_irqs", "1000");
    link.set("gro_flush_timeout", "500000000");
    await_polling_programs(&mut link, &exporter);
    let before = polled_packets();
    let burst = link.burst(&exporter, PACKETS);
    let (polled, filter) = (polled_packets() - before, burst.received.filter_seconds);
    println!("{polled} packets polled; {burst:?}");
    assert!(polled > f64::from(PACKETS / 2), "{polled} {burst:?}");
    assert!((0.9 * filter..2.0 * filter).contains(&burst.busy), "{burst:?}");
}

/// A kernel that cannot let the thread spin leaves it to sleep, and the bounds are the same.
#[test]
fn a_napi_thread_that_is_set_to_spin_counts_only_while_it_receives() {
    let exporter = Exporter::start(EXACT);
    let mut link = Link::create("sleep");
    let (thread, napi) = link.thread();
    let answer = run(Command::new(workload("napi_spin")).arg(napi)).success().stdout;
    wait_until("the thread to be found", || {
        let burst = link.burst(&exporter, 50);
        burst.busy_on_1 > 0.5 * burst.received.filter_seconds
    });
    let before = cpu_seconds(thread);
    let burst = link.burst(&exporter, PACKETS);
    let (ran, filter) = (cpu_seconds(thread) - before, burst.received.filter_seconds);
    println!("{}: the thread ran {ran} s; {burst:?}", answer.trim());
    assert_eq!(ran > 3.0 * filter, answer.trim() == "spinning", "{answer}: {ran} s, {burst:?}");
    assert!((0.7 * filter..2.0 * filter).contains(&burst.busy_on_1), "{burst:?}");
}
