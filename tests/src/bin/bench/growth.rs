//! Time and memory at the usual size and at ten times it.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use pilotlight_tests::{Exporter, Process, checkout, workload};

use crate::{
    Figures,
    footprint::Receiver,
    usage::{Usage, time_bpf_programs},
};

const SAMPLING_ONLY: &str = "default_probes: false\ndrops: {enabled: false}\n";

/// Programs whose samples nearly all differ once `depth` is 8.
fn trees(count: usize, arguments: &[&str]) -> Vec<Process> {
    let program = workload("bench_tree");
    (0..count).map(|_| Process::spawn(Command::new(&program).args(arguments))).collect()
}

/// The exporter with this benchmark's own children as its targets.
fn sampler(comm: &str, config: &str) -> Exporter {
    Exporter::start_with(
        &format!("{SAMPLING_ONLY}{config}"),
        &["--comm", comm, "--pid", &std::process::id().to_string()],
    )
}

/// Watches the exporter for a time, and prints what each sample cost. Returns the samples.
fn watch(what: &str, exporter: &Exporter, seconds: u64) -> f64 {
    let _timing = time_bpf_programs();
    let samples = || exporter.metrics().sum("pilotlight_cpu_samples_total", &[]);
    let before = (samples(), Usage::of(exporter.process.pid()));
    thread::sleep(Duration::from_secs(seconds));
    let (usage, samples) = (Usage::of(exporter.process.pid()).since(before.1), samples() - before.0);
    let lost = |reason| exporter.metrics().sum("pilotlight_lost_total", &[("reason", reason)]);
    println!(
        "{what:28} {:.0} samples/s, {:.1} µs in BPF and {:.1} µs outside, {:.1} MiB peak RSS and maps, {} lost, {} folded",
        samples / seconds as f64,
        usage.bpf * 1e6 / samples,
        usage.process * 1e6 / samples,
        usage.peak + usage.maps,
        lost("ring_full") + lost("queue_full"),
        lost("memory_limit"),
    );
    samples
}

pub fn processes() {
    for count in [100, 1000] {
        // Together they keep about one core busy.
        let _programs = trees(count, &["2", &(count * 200).to_string()]);
        watch(&format!("{count} processes"), &sampler("bench_tree", "cpu: {frequency: 499}"), 15);
    }
}

pub fn probes() {
    for count in [10, 100] {
        let program = workload("bench_tree").display().to_string();
        let probes = (0..count)
            .map(|index| format!("\n- {{name: p{index}, function: branch{}, binary: {program}}}", index % 8));
        let start = Instant::now();
        let exporter = sampler("bench_tree", &format!("probes:{}", probes.collect::<String>()));
        let (ready, up) = (start.elapsed(), exporter.metrics().sum("pilotlight_probe_up", &[]));
        let before = Usage::of(exporter.process.pid());
        (0..20).for_each(|_| drop(exporter.get("/metrics").ok()));
        let usage = Usage::of(exporter.process.pid()).since(before);
        let (scrape, memory) = (usage.process * 1e3 / 20.0, usage.resident + usage.maps);
        println!(
            "{up} of {count} probes up in {ready:.1?}, {scrape:.2} ms of CPU a scrape, {memory:.1} MiB RSS and maps"
        );
    }
}

/// Two CPUs sampled faster stand in for more CPUs at 19 Hz: the pipeline is the same.
pub fn stacks() {
    let _programs = trees(2, &["8"]);
    let cases = [
        ("5,000 stacks a window", 250, 64),
        ("50,000 stacks a window", 2500, 64),
        ("64 CPUs' rate", 608, 176),
        ("128 CPUs' rate", 1216, 304),
        ("1,024 CPUs' rate", 9728, 2096),
    ];
    for (what, frequency, memory) in cases {
        let receiver = Receiver::start();
        let exporter = sampler(
            "bench_tree",
            &format!("{}cpu: {{frequency: {frequency}}}\nlimits: {{memory: {memory}MiB}}", receiver.config),
        );
        let before = Usage::of(exporter.process.pid());
        watch(what, &exporter, 35);
        let grown = Usage::of(exporter.process.pid()).anonymous - before.anonymous;
        let kept = exporter.metrics().value("pilotlight_history_seconds", &[]);
        println!(
            "{:28} limit {memory} MiB; {kept:.0} s kept in {grown:.1} MiB; {:.1} KiB/s pushed",
            "",
            receiver.bytes() / 1024.0 / 30.0
        );
    }
}

pub fn large_binary() {
    let source = checkout().join("tests/workloads/stacks/chain.cpp");
    for (what, comm, compiler) in [("cc1plus", "cc1plus", "g++"), ("clang and libLLVM", "clang++", "clang++")]
    {
        let exporter = sampler(comm, "cpu: {frequency: 499}");
        let script = format!(
            "timeout 15 sh -c 'while {compiler} -O2 -S -o /dev/null {}; do :; done'",
            source.display()
        );
        let mut compiling = Process::spawn(Command::new("sh").args(["-c", &script]));
        watch(what, &exporter, 15);
        compiling.wait();
    }
}

/// Windows of one second at ten times the frequency hold what ordinary ones do.
pub fn query() {
    let _programs = trees(1, &["3"]);
    let exporter = sampler("bench_tree", "window: 1s\ncpu: {frequency: 380}");
    thread::sleep(Duration::from_secs(362));
    for (what, since) in [("36 windows (6 minutes)", "36s"), ("360 windows (an hour)", "360s")] {
        let timed = |_| {
            let before = Usage::of(exporter.process.pid());
            exporter.get(&format!("/debug/pprof/profile?since={since}")).ok();
            Usage::of(exporter.process.pid()).since(before).process * 1e3
        };
        println!("{what:24} {:.1} ms of CPU", Figures((0..9).map(timed).collect()));
    }
    let usage = Usage::of(exporter.process.pid());
    println!("{:.1} MiB peak RSS and maps", usage.peak + usage.maps);
}
