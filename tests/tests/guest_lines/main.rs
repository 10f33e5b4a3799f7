//! `pilotlight lines` on the kernel and on nfsd. The tests that need debug files are in `linux_6_1`.

mod linux_6_1;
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
    Process, Signal, Undo, assert_in_guest, checkout, pilotlight, sh, start_one_shot, workload,
};
use report::{Report, calls, number};
use serde_json::Value;

/// Each change to kernel code waits for both emulated CPUs, which is slow on a busy machine.
const PATCHING_PATIENCE: Duration = Duration::from_secs(900);
/// Each write of the exported disk takes this long.
const DISK_DELAY_NS: u64 = 50_000_000;

fn lines(arguments: &[&str]) -> Report {
    let mut command = pilotlight(&["lines", "-o", "json", "--cpu-per-core", "off"]);
    Report(Process::spawn(command.args(arguments)).wait_within(PATCHING_PATIENCE).success().json())
}

fn opens_that_the_server_counted() -> u64 {
    let statistics = fs::read_to_string("/proc/net/rpc/nfsd").unwrap();
    let by_operation = statistics.lines().find_map(|line| line.strip_prefix("proc4ops ")).unwrap();
    by_operation.split(' ').nth(1 + 18).unwrap().parse().unwrap()
}

/// Times `nfsd4_open` over eight opens by name, which wait for the disk, and four by file handle.
fn time_opens(flags: &[&str]) -> Report {
    assert_in_guest();
    let script = checkout().join("tests/tests/guest_lines/nfs.sh").display().to_string();
    let _server = Undo::shell(format!("{script} stop"));
    sh(&format!("{script} start"));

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
fn twelve_nfs_opens_are_followed_by_block_without_a_debug_file() {
    let by_block = time_opens(&[]);
    assert!(
        by_block.lines().iter().all(|block| block["line"].is_null() && block["offset"].is_i64()),
        "{by_block}"
    );

    sh("mount --bind /dev/null /proc/kcore");
    let _masked = Undo::shell("umount /proc/kcore");
    let from_file = lines(&["module:nfsd", "nfsd4_open", "--list"]);
    let waiting = by_block.costliest();
    let same = |block: &Value| block["callees"] == waiting["callees"] && block["offset"] == waiting["offset"];
    assert!(from_file.lines().iter().any(same), "{waiting} is not in {from_file}");
}

/// Times `hrtimer_nanosleep` for a program that sleeps twelve times, and returns the line that sleeps.
fn time_sleeps(flags: &[&str]) -> Value {
    assert_in_guest();
    let command = format!("{} work", workload("lines_O2").display());
    let report = lines(&[&["kernel", "hrtimer_nanosleep", "-c", &command], flags].concat());
    assert_eq!(report.calls(), 12, "{report}");
    report.assert_balanced();
    let sleep = report.calling("do_nanosleep");
    assert!(sleep == report.costliest() && number(sleep, "avg_ns") > 3_500_000, "{report}");
    sleep.clone()
}

#[test]
fn a_core_function_that_sleeps_is_timed_by_block_for_its_target_alone() {
    let sleep = time_sleeps(&[]);
    assert!(sleep["file"].is_null(), "{sleep}");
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
