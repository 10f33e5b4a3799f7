//! The exporter goes on, and what it saw is delivered or counted as lost.

use std::{fs, process::Command, thread, time::Duration};

use pilotlight_tests::{
    Exporter, Folded, Process, Signal, eventually, private_workload, sh, unique_name, wait_until,
};

use crate::{
    assert_share, path_of, reaches_root,
    watched::{HISTORY, Watched, unix_now},
};

fn descriptors(exporter: &Exporter) -> Vec<String> {
    let pids = [exporter.process.pid(), exporter.reader_pid()];
    let entries = pids.into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap());
    entries.filter_map(|entry| Some(fs::read_link(entry.ok()?.path()).ok()?.display().to_string())).collect()
}

#[test]
fn what_comes_while_the_exporter_is_stopped_is_delivered_or_counted() {
    let mut watched = Watched::start("cpu: {frequency: 999}");
    watched.exporter.process.signal(Signal::SIGSTOP);
    let stopped = unix_now();
    watched.run(&format!("{} plain 1200", path_of("chain")));
    let pause = unix_now() - stopped;
    watched.exporter.process.signal(Signal::SIGCONT);
    let (delivered, dropped) = (watched.settled().total() as f64, watched.lost("cpu", "ring_full"));
    let (expected, skipped) = (1.2 * 999.0, watched.lost("cpu", "skipped"));
    assert!(delivered > 0.0 && dropped > 0.0, "{delivered} delivered, {dropped} lost");
    assert!(
        delivered + dropped < expected * 1.2 && delivered + dropped + skipped > expected * 0.8,
        "{delivered} + {dropped}"
    );
    assert!(watched.exporter.metrics().value("pilotlight_history_seconds", &[]) >= pause);
}

#[test]
fn a_library_that_is_truncated_or_rewritten_while_in_use_harms_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let (chain, library, copy) =
        (path_of("chain"), path_of("chain_lib.so"), directory.path().join("lib.so").display().to_string());
    let in_library = |profile: Folded| profile.count(|stack| stack.has_chain(&["_start", "library_leaf"]));
    let mut watched = Watched::start("cpu: {frequency: 499}");
    let mut named = 0;
    for damage in [
        format!(": >{copy}"),
        format!("truncate -s 5000 {copy}"),
        format!("cat {} >{copy}", path_of("chain_cpp")),
    ] {
        watched.run(&format!("ulimit -c 0; cp {library} {copy}; {chain} dlopen 120000 {copy} &"));
        wait_until("the library to be in use", || in_library(watched.exporter.folded(HISTORY)) > named);
        watched.run(&format!("{damage}; sleep 0.1; kill $!; wait"));
        named = in_library(watched.settled());
    }
    watched.run(&format!("cp {library} {copy}; {chain} dlopen 400 {copy}"));
    let profile = watched.settled();
    assert!(in_library(profile.clone()) > named + 100, "{named} before:\n{profile}");
    wait_until("the files to be closed", || {
        !descriptors(&watched.exporter).iter().any(|file| file.contains("lib.so") || *file == chain)
    });
}

#[test]
fn a_low_limit_on_open_files_still_gives_stacks() {
    let program = Process::spawn(Command::new(path_of("chain")).args(["plain", "120000"]));
    let exporter =
        Exporter::start_with("window: 500ms\ncpu: {frequency: 199}", &["--pid", &program.pid().to_string()]);
    exporter.limit_descriptors(40);
    let crowd: Vec<_> = (0..150)
        .filter_map(|_| std::net::TcpStream::connect_timeout(&exporter.address, Duration::from_secs(1)).ok())
        .collect();
    // The exporter cannot be asked anything meanwhile, so two of its windows are waited out.
    thread::sleep(Duration::from_secs(1));
    drop(crowd);
    wait_until("named stacks", || {
        exporter
            .folded("/debug/pprof/profile?seconds=0.5")
            .count(|stack| stack.has_chain(&["_start", "leaf"]))
            > 0
    });
    exporter.get("/-/ready").ok();
}

#[test]
fn a_hundred_reloads_leak_nothing() {
    let program = private_workload("chain_static");
    let config = |round: u32| {
        format!("probes: [{{function: outer, binary: {}, name: p{}}}]", program.display(), round % 2)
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
        private_workload("chain").display()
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

mod alone {
    use super::*;

    #[test]
    fn a_storm_of_short_processes_is_unwound() {
        let mut watched = Watched::start("cpu: {frequency: 199}");
        watched.run("seq 5000 | xargs -P4 -n1 /bin/true");
        let stat = fs::read_to_string(format!("/proc/{}/stat", watched.shell.pid())).unwrap();
        // The children's user and system time, in hundredths of a second.
        let used =
            stat.split(' ').skip(15).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0;
        let profile = watched.settled();
        let all = profile.total() as f64
            + watched.exporter.metrics().sum("pilotlight_lost_total", &[("source", "cpu")]);
        assert!(all > 0.7 * used * 199.0, "{all} samples and losses for {used} s");
        println!("{} records of processes were lost", watched.lost("processes", "ring_full"));
        assert_share("storm", &profile, 0.95, reaches_root);
    }

    #[test]
    fn the_memory_limit_holds_when_every_stack_is_new() {
        let mut watched = Watched::start("cpu: {frequency: 4999}\nlimits: {memory: 56MiB}");
        watched.run(&format!("{} 120 &", path_of("bench_tree")));
        let exporter = &watched.exporter;
        let metrics_within_the_limit = || {
            let metrics = exporter.metrics();
            let (resident, maps) = (
                metrics.value("process_resident_memory_bytes", &[]),
                metrics.value("pilotlight_bpf_map_bytes", &[]),
            );
            assert!(resident + maps < 56.0 * 1048576.0, "{resident} bytes resident, and {maps} in maps");
            metrics
        };
        wait_until("old windows to be evicted", || {
            metrics_within_the_limit().value("pilotlight_history_evictions_total", &[]) >= 4.0
        });
        assert!(exporter.folded("/debug/pprof/profile?seconds=1").total() > 0);
        // Each end of a window is dated by its own reading of the wall clock.
        let kept = metrics_within_the_limit().value("pilotlight_history_seconds", &[]);
        assert!((kept * 1000.0).round() >= 500.0, "{kept} s is not one whole window");
    }
}
