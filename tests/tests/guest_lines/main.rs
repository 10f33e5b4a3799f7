//! `pilotlight lines` on the kernel and on nfsd. Only the 6.1 guest has debug files.

#[path = "../host_lines/report.rs"]
mod report;

use std::{
    fs,
    net::UdpSocket,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use pilotlight_tests::{
    Process, Signal, Undo, assert_in_guest, cache_dir, checkout, guest_kernel, pilotlight, sh,
    start_one_shot, workload,
};
use report::{Report, calls, number};
use serde_json::Value;

/// Each change to kernel code waits for both emulated CPUs, which is slow on a busy machine.
const PATCHING_PATIENCE: Duration = Duration::from_secs(900);
/// Each write of the exported disk takes this long.
const DISK_DELAY_NS: u64 = 50_000_000;

/// A file that tests/prepare/guest_lines fetched; `None` in the guest that is tested without any.
fn debug_file(name: &str) -> Option<String> {
    let kernel = guest_kernel();
    let folder = cache_dir().join(format!("kernel-debug/{}_{}", kernel.package, kernel.version));
    (kernel.series == "6.1").then(|| folder.join(name).display().to_string())
}

fn lines(arguments: &[&str]) -> Report {
    let mut command = pilotlight(&["lines", "-o", "json", "--cpu-per-core", "off"]);
    Report(Process::spawn(command.args(arguments)).wait_within(PATCHING_PATIENCE).success().json())
}

/// Removing a kprobe waits for several grace periods, and `nfsd4_open` takes over a hundred.
fn expedite_rcu() -> Undo {
    let before = fs::read_to_string("/sys/kernel/rcu_expedited").unwrap();
    fs::write("/sys/kernel/rcu_expedited", "1").unwrap();
    Undo::shell(format!("echo {} >/sys/kernel/rcu_expedited", before.trim()))
}

fn opens_that_the_server_counted() -> u64 {
    let statistics = fs::read_to_string("/proc/net/rpc/nfsd").unwrap();
    let by_operation = statistics.lines().find_map(|line| line.strip_prefix("proc4ops ")).unwrap();
    by_operation.split(' ').nth(1 + 18).unwrap().parse().unwrap()
}

/// Times `nfsd4_open` over eight opens by name, which wait for the disk, and four by file handle.
fn time_opens(script: &str, flags: &[&str]) -> Report {
    let before = opens_that_the_server_counted();
    let report =
        lines(&[&["module:nfsd", "nfsd4_open", "--all", "-c", &format!("{script} opens")], flags].concat());
    assert_eq!([report.calls(), opens_that_the_server_counted() - before], [12, 12], "{report}");
    report.assert_balanced();
    assert!(
        report.lines().iter().any(|line| report.ways_out(line) == [4, 8]),
        "no switch on the claim: {report}"
    );
    let finishing = report.lines().iter().filter(|line| calls(line, "nfsd4_process_open2"));
    assert_eq!(finishing.map(|line| number(line, "count")).sum::<u64>(), 12, "{report}");
    let costliest = report.costliest();
    let into_file_system = ["do_open_lookup", "nfsd4_create_file", "nfsd_create_setattr"];
    assert!(into_file_system.iter().any(|callee| calls(costliest, callee)), "{costliest}");
    assert!(
        number(costliest, "count") == 8 && number(costliest, "avg_ns") > DISK_DELAY_NS * 8 / 10,
        "{costliest}"
    );
    report
}

#[test]
fn twelve_nfs_opens_are_followed_by_line_and_by_block() {
    assert_in_guest();
    let script = checkout().join("tests/tests/guest_lines/nfs.sh").display().to_string();
    let _expedited = expedite_rcu();
    let _server = Undo::shell(format!("{script} stop"));
    sh(&format!("{script} start"));

    let by_block = time_opens(&script, &[]);
    assert!(
        by_block.lines().iter().all(|block| block["line"].is_null() && block["offset"].is_i64()),
        "{by_block}"
    );

    if let Some(module) = debug_file("nfsd.ko") {
        let by_line = time_opens(&script, &["--debuginfo", &module]);
        assert!(
            by_line.lines().iter().all(|line| line["file"].as_str().unwrap().ends_with("fs/nfsd/nfs4proc.c"))
        );
        // binutils reads the same debug file: each line is one that it finds in the function.
        let known = sh(&format!(
            "objdump --disassemble=nfsd4_open --line-numbers --inlines {module} | grep -o 'nfs4proc.c:[0-9]*'"
        ));
        for line in by_line.lines() {
            assert!(known.lines().any(|known| known == format!("nfs4proc.c:{}", line["line"])), "{line}");
        }
    }

    sh("mount --bind /dev/null /proc/kcore");
    let _masked = Undo::shell("umount /proc/kcore");
    let from_file = lines(&["module:nfsd", "nfsd4_open", "--list"]);
    let waiting = by_block.costliest();
    let same = |block: &Value| block["callees"] == waiting["callees"] && block["offset"] == waiting["offset"];
    assert!(from_file.lines().iter().any(same), "{waiting} is not in {from_file}");
}

#[test]
fn a_core_function_that_sleeps_is_timed_for_its_target_alone() {
    assert_in_guest();
    let command = format!("{} work", workload("lines_O2").display());
    let vmlinux = debug_file("vmlinux");
    let flags = vmlinux.iter().flat_map(|file| ["--debuginfo", file]);
    let report =
        lines(&["kernel", "hrtimer_nanosleep", "-c", &command].into_iter().chain(flags).collect::<Vec<_>>());
    assert_eq!(report.calls(), 12, "{report}");
    report.assert_balanced();
    let sleep = report.calling("do_nanosleep");
    assert!(sleep == report.costliest() && number(sleep, "avg_ns") > 3_500_000, "{report}");
    assert_eq!(
        sleep["file"].as_str().is_some_and(|file| file.ends_with("kernel/time/hrtimer.c")),
        vmlinux.is_some()
    );
}

fn net_rx_runs() -> u64 {
    let softirqs = fs::read_to_string("/proc/softirqs").unwrap();
    let by_cpu = softirqs.lines().find_map(|line| line.trim().strip_prefix("NET_RX:")).unwrap();
    by_cpu.split_whitespace().map(|runs| runs.parse::<u64>().unwrap()).sum()
}

#[test]
fn net_rx_action_in_a_flood_is_probed_for_only_a_part_of_the_time() {
    assert_in_guest();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let arguments = ["lines", "kernel", "net_rx_action", "--cpu-per-core", "5%", "-o", "json"];
    let (mut timing, done) = (start_one_shot(&arguments), AtomicBool::new(false));
    let (before, start) = (net_rx_runs(), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) && start.elapsed() < Duration::from_secs(150) {
                socket.send_to(b"flood", socket.local_addr().unwrap()).unwrap();
            }
        });
        timing.wait_for_stderr("over the CPU budget");
        thread::sleep(Duration::from_secs(6));
        done.store(true, Relaxed);
    });
    let runs = net_rx_runs() - before;
    timing.signal(Signal::SIGINT);
    let report = Report(timing.wait_within(PATCHING_PATIENCE).success().json());
    assert!(
        report.0["limited"] == true && (1..runs / 2).contains(&report.calls()),
        "of {runs} calls: {report}"
    );
    assert!(number(report.calling("napi_poll"), "count") >= report.calls() / 2, "{report}");
}

#[test]
fn a_program_is_timed_on_older_kernels_too() {
    assert_in_guest();
    let program = workload("lines_O2").display().to_string();
    let report = lines(&[&program, "work", "-c", &format!("{program} work")]);
    report.assert_balanced();
    assert_eq!(
        ["usleep", "note_often", "note_seldom"].map(|callee| number(report.calling(callee), "count")),
        [12, 8, 4]
    );
}
