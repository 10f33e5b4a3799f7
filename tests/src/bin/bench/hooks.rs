//! The time that hooks add to each turn of a pinned loop.

use std::{process::Command, thread, time::Duration};

use pilotlight_tests::{Exporter, Process, run, wait_until, workload};

use crate::{
    Figures, rounds, switched,
    usage::{descriptor_infos, field},
};

const NO_BUDGET: &str = "limits: {cpu: off, cpu_per_core: off}\ncpu: {enabled: false}\n";
const SOFTIRQ_HISTOGRAM: &str = "tracepoint:irq:softirq_entry /args->vec == 3/ { @start[cpu] = nsecs; } \
    tracepoint:irq:softirq_exit /args->vec == 3 && @start[cpu]/ { @ns = hist(nsecs - @start[cpu]); }";
const DROPS_BY_REASON: &str = "tracepoint:skb:kfree_skb { @[args->reason] = count(); }";

/// pilotlight or a peer.
pub trait Running {
    fn pid(&self) -> u32;
}

impl Running for Process {
    fn pid(&self) -> u32 {
        self.pid()
    }
}

impl Running for Exporter {
    fn pid(&self) -> u32 {
        self.process.pid()
    }
}

/// A name, and how to attach it for as long as the result lives.
pub type Contender<'a> = (&'a str, &'a dyn Fn() -> Box<dyn Running>);

/// Nanoseconds a packet: the mean, and that of the quickest chunks, which nothing disturbed.
fn packet_time(mode: &str, milliseconds: u32) -> (f64, f64) {
    let output =
        run(Command::new(workload("bench_udp")).args([mode, &milliseconds.to_string()])).success().stdout;
    let (mean, quickest) = output.trim().split_once(' ').expect("two figures");
    (mean.parse().expect("a figure"), quickest.parse().expect("a figure"))
}

/// Each contender's times, less the median of the bare runs between the rounds. It serves any kind of
/// hook, and is good to about 100 ns.
pub fn added_time<const N: usize>(mode: &str, rounds: usize, contenders: [Contender<'_>; N]) -> [Figures; N] {
    added_to(|| packet_time(mode, 2000).1, rounds, contenders)
}

fn added_to<const N: usize>(
    mut measure: impl FnMut() -> f64,
    rounds: usize,
    contenders: [Contender<'_>; N],
) -> [Figures; N] {
    let (mut bare, mut times) = (Figures(vec![measure()]), contenders.map(|_| Figures::default()));
    for _ in 0..rounds {
        for ((_, attach), times) in contenders.iter().zip(&mut times) {
            let attached = attach();
            times.0.push(measure());
            drop(attached);
            // The kernel lets go of programs a moment after their process has ended.
            thread::sleep(Duration::from_millis(300));
        }
        bare.0.push(measure());
    }
    let added = times.map(|times| Figures(times.0.iter().map(|time| time - bare.quantile(0.5)).collect()));
    println!("{:24} {bare:.0} ns", "nothing attached");
    contenders.iter().zip(&added).for_each(|((name, _), added)| println!("{name:24} adds {added:.0} ns"));
    added
}

/// A command with tracefs in both its places, in a mount namespace of its own.
pub fn with_tracefs(program: &str) -> Command {
    let script = "for fs in debugfs:debug tracefs:tracing; do mount -t ${fs%:*} none /sys/kernel/${fs#*:}; done 2>&-; exec \"$@\"";
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh", program]);
    command
}

/// A peer that prints `ready` once attached.
pub fn peer(command: &[&str], ready: &str) -> Box<dyn Running> {
    let mut peer = Process::spawn(with_tracefs("stdbuf").arg("-oL").args(command));
    peer.wait_for_stdout(ready);
    thread::sleep(Duration::from_millis(500));
    Box::new(peer)
}

fn empty(tracepoints: &[&str]) -> Box<dyn Running> {
    let program = workload("bench_bpf");
    peer(&[&[program.to_str().expect("a UTF-8 path")], tracepoints].concat(), "attached")
}

/// The exporter with nothing but a `net_rx_action` probe that has these `keys`.
pub fn probe_alone(keys: &str) -> Box<dyn Running> {
    let exporter = Exporter::start(&format!(
        "{NO_BUDGET}drops: {{enabled: false}}\nprobes: [{{function: net_rx_action, {keys}}}]"
    ));
    assert_eq!(exporter.metrics().sum("pilotlight_probe_up", &[]), 1.0, "{}", exporter.log());
    Box::new(exporter)
}

pub fn probe() {
    let every: Contender<'_> = ("pilotlight", &|| probe_alone("mechanism: tracepoint, slow: 1ms"));
    let [empty, three_empty, default, ours, sampled, softirqs] = switched::added_time(
        "receive",
        [
            ("empty programs", &|| empty(&["softirq_entry", "softirq_exit"])),
            ("three empty programs", &|| empty(&["softirq_raise", "softirq_entry", "softirq_exit"])),
            ("the default config", &|| Box::new(Exporter::start(NO_BUDGET))),
            every,
            ("pilotlight, sample: 16", &|| probe_alone("mechanism: tracepoint, slow: 1ms, sample: 16")),
            ("softirqs -d", &|| peer(&["softirqs", "-d"], "Tracing")),
        ],
    );
    println!("default / softirqs       {}, aim 1.1", default.over(&softirqs));
    println!("default / three empty    {}", default.over(&three_empty));
    println!("pilotlight / softirqs    {}, aim 0.65", ours.over(&softirqs));
    println!("pilotlight / empty       {}, aim 1.5", ours.over(&empty));
    println!("sample: 16 / empty       {}, aim 1.15", sampled.over(&empty));
    println!("pilotlight / bpftrace    {}, aim 0.35", over_bpftrace("receive", every, SOFTIRQ_HISTOGRAM));
}

pub fn dropped_packet() {
    let config = format!("{NO_BUDGET}default_probes: false\ndrops: {{net_rx_timing: false}}");
    let ledger: Contender<'_> = ("pilotlight", &|| Box::new(Exporter::start(&config)));
    let [empty, ours] = switched::added_time("drop", [("empty program", &|| empty(&["kfree_skb"])), ledger]);
    println!("pilotlight / empty       {}, aim 1.5", ours.over(&empty));
    println!("pilotlight / bpftrace    {}", over_bpftrace("drop", ledger, DROPS_BY_REASON));
}

pub fn context_switch() {
    let mut program = Process::spawn(&mut Command::new(workload("bench_pipe")));
    let (pid, mut round) = (program.pid().to_string(), 0..);
    let measure = || {
        program.send_line("");
        let line = program.wait_for_stdout(&format!("round {}.", round.next().expect("no end")));
        field(&line, "").expect("a figure")
    };
    let exporter =
        |config: &str| -> Box<dyn Running> { Box::new(Exporter::start_with(config, &["--pid", &pid])) };
    let offcputime = || -> Box<dyn Running> {
        let peer = Process::spawn(with_tracefs("offcputime").args(["--pid", &pid]));
        // It prints nothing until it ends.
        wait_until("offcputime to attach", || {
            descriptor_infos(peer.pid()).iter().any(|info| info.contains("link_type:"))
        });
        Box::new(peer)
    };
    let [_, ours, every, theirs] = added_to(
        measure,
        rounds(7),
        [
            ("the default config", &|| exporter("")),
            ("pilotlight", &|| exporter("offcpu: {enabled: true}")),
            ("pilotlight, min: 0s", &|| exporter("offcpu: {enabled: true, min: 0s}")),
            ("offcputime", &offcputime),
        ],
    );
    println!("pilotlight / offcputime  {}, aim 0.5", ours.over(&theirs));
    println!("min: 0s / offcputime     {}", every.over(&theirs));
}

/// bpftrace attaches through perf events, which cannot be switched quickly.
fn over_bpftrace(mode: &str, ours: Contender<'_>, script: &str) -> Figures {
    let bpftrace: Contender<'_> = ("bpftrace", &|| peer(&["bpftrace", "-e", script], "Attaching"));
    let [ours, theirs] = added_time(mode, rounds(5), [ours, bpftrace]);
    ours.over(&theirs)
}

pub fn saturated_core() {
    let mut kept = Figures::default();
    for _ in 0..rounds(5) {
        let before = packet_time("receive", 2000).0;
        let exporter = Exporter::start_with("", &["--comm", "bench_udp"]);
        // The budget needs a moment to step in.
        packet_time("receive", 3000);
        let with = packet_time("receive", 6000).0;
        drop(exporter);
        thread::sleep(Duration::from_millis(300));
        kept.0.push((before + packet_time("receive", 2000).0) / 2.0 / with);
    }
    println!("throughput with the default config / with nothing attached  {kept:.3}, aim 0.95");
}
