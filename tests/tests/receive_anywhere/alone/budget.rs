//! The shared programs under the budget.

use std::{
    net::UdpSocket,
    time::{Duration, Instant},
};

use pilotlight_tests::{Exporter, Metrics, wait_until};

use crate::receive_anywhere::rig::*;

#[test]
fn under_a_flood_the_probe_and_the_timing_have_one_coverage_and_one_cost_and_are_scaled_alike() {
    let exporter = Exporter::start(EXACT);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    let trip = || assert_eq!((socket.send(b"x").unwrap(), socket.recv(&mut [0]).unwrap()), (1, 1));
    pin(0);
    // The flood keeps the pace that it has with the programs attached, so its rate does not depend on them.
    let start = Instant::now();
    (0..10_000).for_each(|_| trip());
    let period = start.elapsed() / 10_000;
    // So many seconds' worth of packets: a flood that is kept from its CPU is uneven, and needs more cycles.
    let flood = |seconds| {
        for _ in 0..Duration::from_secs(seconds).as_nanos() / period.as_nanos() {
            let next = Instant::now() + period;
            trip();
            while Instant::now() < next {}
        }
        exporter.metrics()
    };
    let both = |metrics: &Metrics, name| {
        ["net_rx_action", "net_rx"].map(|hook| metrics.value(name, &[("name", hook)]))
    };
    let coverage = |metrics: &Metrics| both(metrics, "pilotlight_coverage_ratio");
    let config = "cpu: {enabled: false}\nlimits: {cpu: off, cpu_per_core: 0.5%}\n";
    exporter.reload(config).ok();
    wait_until(
        "the budget to step in",
        || matches!(coverage(&flood(1)), [probe, timing] if probe < 0.125 && timing == probe),
    );

    let (first, start) = (flood(1), softirqs());
    let (last, runs) = (flood(8), softirqs() - start);
    let [waits, calls] = [WAITS, DURATIONS].map(|name| {
        let estimate = last.histogram(name, &[]).count - first.histogram(name, &[]).count;
        // A missing scale would be eightfold or more.
        assert!((0.5..1.5).contains(&(estimate / runs)), "{name}: {estimate} of {runs}");
        estimate
    });
    assert!((0.85..1.15).contains(&(waits / calls)), "{waits} waits in {calls} calls");
    let seconds = last.histogram(DURATIONS, &[]).sum - first.histogram(DURATIONS, &[]).sum;
    let busy = last.sum(BUSY, &[]) - first.sum(BUSY, &[]);
    assert!((0.33..3.0).contains(&(busy / seconds)), "{busy} s busy, {seconds} s in calls");
    let [probe, timing] = both(&last, "pilotlight_hook_cpu_seconds_total");
    assert!(probe > 0.0 && timing == 0.0, "{probe} and {timing}");

    exporter.reload(&format!("{config}default_probes: false")).ok();
    wait_until("the timing to pay for itself", || {
        let metrics = flood(1);
        let own = |name| metrics.value(name, &[("name", "net_rx")]);
        own("pilotlight_coverage_ratio") < 1.0 && own("pilotlight_hook_cpu_seconds_total") > 0.0
    });
    exporter.reload(EXACT).ok();
    wait_until("both to be exact", || coverage(&exporter.metrics()) == [1.0; 2]);
    assert!(exporter.metrics().histogram(WAITS, &[]).count > last.histogram(WAITS, &[]).count);
}
