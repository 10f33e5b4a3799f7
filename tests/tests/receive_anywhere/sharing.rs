//! One set of programs for the probe, the wait and the busy time.

use std::net::UdpSocket;

use pilotlight_tests::{Exporter, Metrics};

use super::rig::*;

const PACKETS: u32 = 300;
const ALL_THREE: &[&str] = &["softirq_entry", "softirq_exit", "softirq_raise"];
const PAIR: &[&str] = &["softirq_entry", "softirq_exit"];
const COST: &str = "pilotlight_hook_cpu_seconds_total";
const TIMING: [(&str, &str); 2] = [("source", "drops"), ("name", "net_rx")];
const PROBE: [(&str, &str); 2] = [("source", "probes"), ("name", "net_rx_action")];

fn timing_counters(metrics: &Metrics) -> [f64; 4] {
    let waits = metrics.histogram(WAITS, &[]);
    [waits.count, waits.sum, metrics.sum(BUSY, &[]), metrics.value(COST, &TIMING)]
}

#[test]
fn three_programs_serve_the_probe_and_the_timing_and_either_goes_on_through_reloads_of_the_other() {
    let exporter = Exporter::start(EXACT);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    let own = "probes: [{function: net_rx_action, mechanism: tracepoint, sample: 16, by: [comm]}]";
    let resized =
        format!("{own}\nlimits: {{series: 1000, cpu: off, cpu_per_core: off}}\ncpu: {{enabled: false}}");
    // Each with its programs, and whether it has the probe.
    let steps = [
        (EXACT.to_owned(), ALL_THREE, true),
        (format!("{EXACT}default_probes: false"), ALL_THREE, false),
        (format!("{EXACT}{own}"), ALL_THREE, true),
        (resized, ALL_THREE, true),
        (format!("{EXACT}default_probes: false\ndrops: {{net_rx_timing: false}}"), &[], false),
        (format!("{EXACT}drops: {{net_rx_timing: false}}"), PAIR, true),
        (EXACT.to_owned(), ALL_THREE, true),
        (format!("{EXACT}drops: {{enabled: false}}"), PAIR, true),
    ];
    let cpus = std::thread::available_parallelism().unwrap().get() as f64;
    let (mut timed, mut probed) = ([0.0; 4], 0.0);
    for (index, (config, programs, has_probe)) in steps.into_iter().enumerate() {
        exporter.reload(&config).ok();
        assert_eq!(attached(&exporter), programs, "{config}");
        let (start, first) = (softirqs(), exporter.metrics());
        (0..PACKETS)
            .for_each(|_| assert_eq!((socket.send(b"x").unwrap(), socket.recv(&mut [0]).unwrap()), (1, 1)));
        let last = exporter.metrics();
        // A softirq that another CPU was running at the start ends after it.
        let runs = 0.9 * f64::from(PACKETS)..=softirqs() - start + cpus;

        let has_series = |labels| last.matching("pilotlight_coverage_ratio", labels).len() == 1;
        assert_eq!((has_series(&PROBE), has_series(&TIMING)), (has_probe, programs == ALL_THREE), "{config}");
        if programs == ALL_THREE {
            let (before, after) = (timing_counters(&first), timing_counters(&last));
            assert!(
                before.iter().zip(timed).all(|(now, then)| *now >= then),
                "{config}: {timed:?} {before:?}"
            );
            assert!(runs.contains(&(after[0] - before[0])), "{config}: {before:?} {after:?} {runs:?}");
            assert!(after[2] > before[2], "{config}");
            timed = after;
        } else {
            // A hook that is switched off loses its series of costs.
            timed[3] = 0.0;
        }
        let calls = |metrics: &Metrics| metrics.sum("pilotlight_probe_calls_total", &[]);
        assert_eq!(runs.contains(&(calls(&last) - calls(&first))), has_probe, "{config}");
        // From there on, the probe's entry stays the same.
        assert!(index <= 5 || calls(&first) >= probed, "{config}");
        probed = calls(&last);
    }
}

#[test]
fn the_busy_time_and_the_probe_hold_a_known_delay() {
    let exporter = Exporter::start(EXACT);
    let burst = Link::create("sleep").burst(&exporter, 50);
    let metrics = exporter.metrics();
    assert!(burst.busy >= burst.received.filter_seconds, "{burst:?}");
    assert!(metrics.histogram(DURATIONS, &[]).sum >= burst.received.filter_seconds, "{burst:?}");
}
