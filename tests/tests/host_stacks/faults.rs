//! The exporter goes on, and what it saw is delivered or counted as lost.

use std::{fs, process::Command, thread, time::Duration};

use pilotlight_tests::{
    Exporter, Process, Signal, eventually, pilotlight_binary, sh, unique_name, wait_until,
};

use crate::{assert_share, path_of, reaches_root};

const HISTORY: &str = "/debug/pprof/profile?since=10m";

/// A shell that runs `script` once it is a target.
fn watch(config: &str, script: &str) -> (Process, Exporter) {
    let mut shell = Process::spawn(Command::new("sh").args(["-c", &format!("read go; {script}")]));
    let exporter =
        Exporter::start_with(&format!("window: 1s\n{config}"), &["--pid", &shell.pid().to_string()]);
    shell.send_line("");
    (shell, exporter)
}

fn lost(exporter: &Exporter, source: &str, reason: &str) -> f64 {
    exporter.metrics().value("pilotlight_lost_total", &[("source", source), ("reason", reason)])
}

/// Once the workload is over, every sample that was counted is in the history.
fn settled_samples(exporter: &Exporter) -> f64 {
    exporter.folded("/debug/pprof/profile?seconds=2");
    let counted = exporter.metrics().sum("pilotlight_cpu_samples_total", &[]);
    assert_eq!(exporter.folded(HISTORY).total() as f64, counted);
    exporter.get("/-/ready").ok();
    counted
}

fn descriptors(exporter: &Exporter) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{}/fd", exporter.process.pid())).unwrap();
    entries.filter_map(|entry| Some(fs::read_link(entry.ok()?.path()).ok()?.display().to_string())).collect()
}

#[test]
fn a_storm_of_short_processes_is_unwound() {
    let (mut shell, exporter) =
        watch("cpu: {frequency: 199}", "seq 5000 | xargs -P4 -n1 /bin/true; cat /proc/$$/stat");
    let stat = shell.wait_within(Duration::from_secs(300)).success().stdout;
    // The children's user and system time, in hundredths of a second.
    let used =
        stat.split(' ').skip(15).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0;
    let all =
        settled_samples(&exporter) + exporter.metrics().sum("pilotlight_lost_total", &[("source", "cpu")]);
    assert!(all > 0.7 * used * 199.0, "{all} samples and losses for {used} s");
    if lost(&exporter, "processes", "ring_full") == 0.0 {
        assert_share("storm", &exporter.folded(HISTORY), 0.95, reaches_root);
    }
}

#[test]
fn what_comes_while_the_exporter_is_stopped_is_delivered_or_counted() {
    let (mut shell, exporter) =
        watch("cpu: {frequency: 199}", &format!("read go; exec {} plain 4000", path_of("chain")));
    exporter.process.signal(Signal::SIGSTOP);
    shell.send_line("");
    thread::sleep(Duration::from_secs(10));
    exporter.process.signal(Signal::SIGCONT);
    shell.wait().success();
    let (delivered, dropped) = (settled_samples(&exporter), lost(&exporter, "cpu", "ring_full"));
    let (expected, skipped) = (4.0 * 199.0, lost(&exporter, "cpu", "skipped"));
    assert!(delivered > 0.0 && dropped > 0.0, "{delivered} delivered, {dropped} lost");
    assert!(
        delivered + dropped < expected * 1.2 && delivered + dropped + skipped > expected * 0.8,
        "{delivered} + {dropped}"
    );
    assert!(exporter.metrics().value("pilotlight_history_seconds", &[]) >= 10.0);
}

#[test]
fn a_library_that_is_truncated_or_rewritten_while_in_use_harms_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let (chain, library, copy) =
        (path_of("chain"), path_of("chain_lib.so"), directory.path().join("lib.so").display().to_string());
    let round =
        |damage: &str| format!("cp {library} {copy}; {chain} dlopen 600 {copy} & sleep 0.6; {damage}; wait;");
    let rounds = [
        format!(": >{copy}"),
        format!("truncate -s 5000 {copy}"),
        format!("cat {} >{copy}", path_of("chain_cpp")),
    ];
    let script: String = rounds.iter().map(|damage| round(damage)).collect();
    let (mut shell, exporter) = watch(
        "cpu: {frequency: 499}",
        &format!("ulimit -c 0; {script} cp {library} {copy}; {chain} dlopen 1500 {copy}"),
    );
    shell.wait();
    settled_samples(&exporter);
    let profile = exporter.folded(HISTORY);
    assert!(profile.count(|stack| stack.has_chain(&["_start", "library_leaf"])) > 300, "{profile}");
    wait_until("the files to be closed", || {
        !descriptors(&exporter).iter().any(|file| file.contains("lib.so") || *file == chain)
    });
}

#[test]
fn a_low_limit_on_open_files_still_gives_stacks() {
    let program = Process::spawn(Command::new(path_of("chain")).args(["plain", "120000"]));
    let mut command = Command::new("prlimit");
    command.arg("--nofile=128:128").arg(pilotlight_binary()).args([
        "serve",
        "--pid",
        &program.pid().to_string(),
    ]);
    let exporter = Exporter::launch(&mut command, Some("window: 1s"));
    let crowd: Vec<_> = (0..150)
        .filter_map(|_| std::net::TcpStream::connect_timeout(&exporter.address, Duration::from_secs(1)).ok())
        .collect();
    thread::sleep(Duration::from_secs(2));
    drop(crowd);
    wait_until("named stacks", || {
        exporter.folded("/debug/pprof/profile?seconds=1").count(|stack| stack.has_chain(&["_start", "leaf"]))
            > 0
    });
    exporter.get("/-/ready").ok();
}

#[test]
fn a_hundred_reloads_leak_nothing() {
    let config = |round: u32| {
        format!("probes: [{{function: outer, binary: {}, name: p{}}}]", path_of("chain_static"), round % 2)
    };
    let exporter = Exporter::start_with(&config(0), &["--comm", &unique_name("no")]);
    let is_kernel_object = |file: &&String| file.starts_with("anon_inode:");
    let usage = || {
        (
            descriptors(&exporter).iter().filter(is_kernel_object).count(),
            exporter.metrics().value("process_resident_memory_bytes", &[]),
        )
    };
    (1..=10).for_each(|round| drop(exporter.reload(&config(round)).ok()));
    let before = usage();
    (1..=90).for_each(|round| drop(exporter.reload(&config(round)).ok()));
    eventually("the descriptors and memory of before", || {
        Some(usage()).filter(|after| after.0 <= before.0 && after.1 < before.1 + 4e6)
    });
    assert_eq!(exporter.metrics().sum("pilotlight_probe_up", &[]), 2.0);
}

#[test]
fn sigkill_leaves_no_program_map_or_mount_behind() {
    let config = format!(
        "probes: [{{function: outer, binary: {}}}]\nevents: [{{match: sched:sched_switch}}]",
        path_of("chain")
    );
    let mounts = || sh("grep -E 'tracefs|bpf|debugfs' /proc/self/mounts || true");
    let before = mounts();
    let mut exporter = Exporter::start_with(&config, &["--comm", &unique_name("no")]);
    let held = sh(&format!(
        "cat /proc/{}/fdinfo/* 2>/dev/null | sed -nE 's/^(prog|map|link)_id:\\s*/\\1 show id /p' | sort -u",
        exporter.process.pid()
    ));
    let exists =
        |object: &&str| Command::new("bpftool").args(object.split(' ')).output().unwrap().status.success();
    assert!(held.lines().filter(exists).count() > 10, "{held}");
    exporter.stop(Signal::SIGKILL);
    wait_until("the kernel to free them all", || held.lines().filter(exists).count() == 0);
    assert_eq!(mounts(), before);
}

#[test]
fn the_memory_limit_holds_when_every_stack_is_new() {
    let tree = path_of("bench_tree");
    let (_shell, exporter) =
        watch("cpu: {frequency: 4999}\nlimits: {memory: 56MiB}", &format!("exec {tree} 60"));
    let metric = |name| exporter.metrics().value(name, &[]);
    wait_until("old windows to be evicted", || metric("pilotlight_history_evictions_total") >= 4.0);
    assert!(
        metric("pilotlight_history_seconds") >= 1.0
            && exporter.folded("/debug/pprof/profile?seconds=1").total() > 0
    );
    let used = metric("process_resident_memory_bytes") + metric("pilotlight_bpf_map_bytes");
    // A build without optimisation has more code; the limit leaves room for the release's.
    let code =
        sh(&format!("sed -n 's/^RssFile:\\s*\\([0-9]*\\).*/\\1/p' /proc/{}/status", exporter.process.pid()));
    let extra_code = (code.trim().parse::<f64>().unwrap() * 1024.0 - 12e6).max(0.0);
    assert!(used - extra_code < 56.0 * 1048576.0, "{used} bytes, {extra_code} of them extra code");
}
