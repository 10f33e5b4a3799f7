//! Drives the `calls` workload, and reads what the exporter made of it.

use std::process::Command;

use pilotlight_tests::{Exporter, Histogram, Metrics, Process};

/// Probes alone, with every call counted.
pub const EXACT: &str = "default_probes: false\ncpu: {enabled: false}\ndrops: {enabled: false}\n\
                         window: 1s\nlimits: {cpu: off, cpu_per_core: off}\n";
pub const DURATIONS: &str = "pilotlight_probe_duration_seconds";

/// A running `calls`.
pub struct Calls {
    pub process: Process,
    sent: u32,
}

/// The workload's own measure of one action.
pub struct Done {
    pub seconds: f64,
    pub calls: f64,
}

impl Calls {
    pub fn start(command: &mut Command) -> Self {
        let mut calls = Self { process: Process::spawn(command), sent: 0 };
        calls.run("tick", 0, 0);
        calls
    }

    /// Queues an action, and returns its number.
    pub fn begin(&mut self, action: &str, count: u32, argument: u32) -> u32 {
        self.sent += 1;
        self.process.send_line(&format!("{} {action} {count} {argument}", self.sent));
        self.sent
    }

    pub fn finish(&mut self) -> Done {
        let line = self.process.wait_for_stdout(&format!("done {} ", self.sent));
        let numbers: Vec<f64> = line.split(' ').skip(2).map(|number| number.parse().unwrap()).collect();
        Done { seconds: numbers[0] / 1e9, calls: numbers[1] }
    }

    pub fn run(&mut self, action: &str, count: u32, argument: u32) -> Done {
        self.begin(action, count, argument);
        self.finish()
    }
}

pub fn calls_of(metrics: &Metrics, probe: &str) -> f64 {
    metrics.value("pilotlight_probe_calls_total", &[("probe", probe)])
}

pub fn durations_of(metrics: &Metrics, probe: &str) -> Histogram {
    metrics.histogram(DURATIONS, &[("probe", probe)])
}

pub fn lost(metrics: &Metrics, reason: &str) -> f64 {
    metrics.value("pilotlight_lost_total", &[("source", "probes"), ("reason", reason)])
}

/// A probe's entry in `/status`.
pub fn status_of(exporter: &Exporter, probe: &str) -> serde_json::Value {
    let status = exporter.status();
    let found = status["probes"].as_array().unwrap().iter().find(|entry| entry["name"] == probe);
    found.unwrap_or_else(|| panic!("no probe {probe} in {status}")).clone()
}

/// Asserts that `count` calls were counted and timed, none shorter than `least` seconds and all
/// together no longer than `most`.
#[track_caller]
pub fn assert_timed(metrics: &Metrics, probe: &str, count: u32, least: f64, most: f64) {
    let (histogram, count) = (durations_of(metrics, probe), f64::from(count));
    assert_eq!((calls_of(metrics, probe), histogram.count), (count, count), "{probe}");
    assert_eq!(histogram.at_most(least), 0.0, "{probe}: {histogram:?}");
    assert!((least * count..=most).contains(&histogram.sum), "{probe}: {histogram:?} against {most}");
    // Whatever the calls took in truth, the buckets and the sum must tell the same.
    let steps = histogram.buckets.windows(2).filter(|pair| pair[1].1 > pair[0].1);
    let floor: f64 = steps.map(|pair| pair[0].0 * (pair[1].1 - pair[0].1)).sum();
    assert!(floor <= histogram.sum && histogram.sum <= 2.0 * floor + count * 3e-7, "{probe}: {histogram:?}");
}

/// The kernel's count of NET_RX softirqs on each CPU.
pub fn receive_softirqs() -> Vec<f64> {
    let table = std::fs::read_to_string("/proc/softirqs").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("NET_RX:")).unwrap();
    row.split_whitespace().map(|count| count.parse().unwrap()).collect()
}

/// Sends packets to itself over loopback, and returns the seconds that each took to send.
pub fn loop_packets(count: u32) -> Vec<f64> {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    socket.set_read_timeout(Some(pilotlight_tests::PATIENCE)).unwrap();
    let round_trip = |_| {
        let start = std::time::Instant::now();
        socket.send(b"x").unwrap();
        socket.recv(&mut [0]).unwrap();
        start.elapsed().as_secs_f64()
    };
    (0..count).map(round_trip).collect()
}
