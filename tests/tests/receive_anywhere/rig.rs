//! Packets whose receipt takes a known time, and what the kernel and the exporter say of them.

use std::{fs, net::UdpSocket, process::Command, thread, time::Duration};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use pilotlight_tests::{Exporter, NetNamespace, Process, sh, wait_until, workload};

/// The default config's hooks, with every call counted.
pub const EXACT: &str = "cpu: {enabled: false}\nlimits: {cpu: off, cpu_per_core: off}\n";
pub const BUSY: &str = "pilotlight_net_rx_busy_seconds_total";
pub const WAITS: &str = "pilotlight_net_rx_wait_seconds";
pub const DURATIONS: &str = "pilotlight_probe_duration_seconds";
const PORT: u16 = 7009;

/// The tracepoints of the receive path that the kernel shows the exporter's programs on, sorted.
pub fn attached(exporter: &Exporter) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", exporter.process.pid())).unwrap().flatten();
    let infos = descriptors.filter_map(|descriptor| fs::read_to_string(descriptor.path()).ok());
    let names =
        infos.filter_map(|info| Some(info.split_once("tp_name:")?.1.split_whitespace().next()?.to_owned()));
    let mut names: Vec<_> = names.filter(|name| name != "kfree_skb" && !name.starts_with("sched_")).collect();
    names.sort();
    names
}

/// The kernel's count of NET_RX softirqs.
pub fn softirqs() -> f64 {
    let table = fs::read_to_string("/proc/softirqs").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("NET_RX:")).unwrap();
    row.split_whitespace().map(|count| count.parse::<f64>().unwrap()).sum()
}

/// Keeps the calling thread on one CPU.
pub fn pin(cpu: usize) {
    let mut cpus = CpuSet::new();
    cpus.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
}

/// A running `slow_receiver`.
pub struct Receiver {
    process: Process,
    asked: u32,
}

/// What it has measured so far.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub packets: f64,
    pub filter_seconds: f64,
    pub cpu_seconds: f64,
}

impl Receiver {
    pub fn start(address: &str, mode: &str, cpu: &str) -> Self {
        let mut command = Command::new("taskset");
        command.args(["-c", cpu]).arg(workload("slow_receiver")).args([address, mode]);
        let mut receiver = Self { process: Process::spawn(&mut command), asked: 0 };
        receiver.so_far();
        receiver
    }

    pub fn so_far(&mut self) -> Received {
        self.process.send_line("");
        let line = self.process.wait_for_stdout(&format!("answer {}.", self.asked));
        self.asked += 1;
        let figures: Vec<f64> = line.split(' ').take(3).map(|figure| figure.parse().unwrap()).collect();
        Received { packets: figures[0], filter_seconds: figures[1], cpu_seconds: figures[2] }
    }
}

/// A veth pair whose outer end has a NAPI, and a receiver behind that end on CPU 1.
pub struct Link {
    receiver: Receiver,
    sender: UdpSocket,
    namespace: NetNamespace,
}

/// How much each figure rose while some packets were received.
#[derive(Debug)]
pub struct Burst {
    pub received: Received,
    /// The exporter's, on all CPUs and on CPU 1.
    pub busy: f64,
    pub busy_on_1: f64,
}

impl Link {
    pub fn create(mode: &str) -> Self {
        let namespace = NetNamespace::create();
        // A veth leaves its NAPI out for a peer that can segment.
        namespace.sh(&format!("ethtool -K {} tso off", namespace.inner_interface));
        sh(&format!("ethtool -K {} gro on", namespace.outer_interface));
        let address = format!("{}:{PORT}", namespace.outer_address);
        let sender = namespace.enter(|| UdpSocket::bind((namespace.inner_address, 0)).unwrap());
        sender.connect(&address).unwrap();
        Self { receiver: Receiver::start(&address, mode, "1"), sender, namespace }
    }

    /// Writes one of the outer end's files in sysfs.
    pub fn set(&self, name: &str, value: &str) {
        fs::write(format!("/sys/class/net/{}/{name}", self.namespace.outer_interface), value).unwrap();
    }

    /// Gives the NAPI a thread on CPU 1, and returns the thread's PID and the NAPI's id.
    pub fn thread(&self) -> (u32, String) {
        self.set("threaded", "1");
        let found =
            sh(&format!("grep -s '^napi/{}-' /proc/[0-9]*/comm || true", self.namespace.outer_interface));
        let pid = found.split('/').nth(2).expect("a NAPI thread");
        sh(&format!("taskset -p 2 {pid}"));
        (pid.parse().unwrap(), found.trim().rsplit('-').next().unwrap().to_owned())
    }

    /// Sends packets from CPU 0, far enough apart that receiving them takes a small part of the time.
    pub fn burst(&mut self, exporter: &Exporter, packets: u32) -> Burst {
        let (first, before) = (exporter.metrics(), self.receiver.so_far());
        let send = || {
            pin(0);
            for _ in 0..packets {
                self.sender.send(b"x").unwrap();
                thread::sleep(Duration::from_millis(15));
            }
        };
        thread::scope(|scope| scope.spawn(send).join().unwrap());
        wait_until("the packets", || self.receiver.so_far().packets == before.packets + f64::from(packets));
        let (after, last) = (self.receiver.so_far(), exporter.metrics());
        let busy = |labels| last.sum(BUSY, labels) - first.sum(BUSY, labels);
        let received = Received {
            packets: after.packets - before.packets,
            filter_seconds: after.filter_seconds - before.filter_seconds,
            cpu_seconds: after.cpu_seconds - before.cpu_seconds,
        };
        Burst { received, busy: busy(&[]), busy_on_1: busy(&[("cpu", "1")]) }
    }
}
