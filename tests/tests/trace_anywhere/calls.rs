//! System calls.

use std::process::{Command, Stdio};

use pilotlight_tests::{Process, Signal, pilotlight_binary, run, sh, start_one_shot, wait_until, workload};

use super::*;

fn opens() -> String {
    format!("{} opens", workload("shop_probes").display())
}

#[test]
fn the_calls_their_order_their_paths_and_their_errors_are_those_of_strace() {
    for command in [opens(), "ls -l /etc/passwd /nowhere".into()] {
        let by_strace =
            sh(&format!("F=$(mktemp); strace -qq -o $F {command} >/dev/null 2>&1 || true; cat $F; rm $F"));
        let script = format!(
            "{} trace 'syscalls:*' -o json --cpu-per-core off -c '{command}' 2>/dev/null",
            pilotlight_binary().display()
        );
        let ours = lines(&sh(&script));
        assert_eq!(
            ours.iter().map(|call| call["syscall"].as_str().unwrap()).collect::<Vec<_>>(),
            Vec::from_iter(by_strace.lines().map(|line| line.split('(').next().unwrap()))
        );
        for (call, line) in ours.iter().zip(by_strace.lines()) {
            let error = line.rsplit_once(" = -1 ").map(|(_, rest)| rest.split(' ').next().unwrap());
            assert_eq!(call["error"].as_str(), error, "{line}: {call}");
            assert!(
                call["fields"]["filename"].as_str().is_none_or(|path| line.contains(&format!("{path:?}"))),
                "{line}: {call}"
            );
            assert_eq!(call["duration_ns"].is_null(), line.ends_with("= ?"), "{line}: {call}");
        }
    }
}

#[test]
fn a_filter_takes_arguments_the_result_and_the_duration_together() {
    let failed = traced(&["openat", "--where", "ret == ENOTDIR || filename == /nowhere"], &opens());
    assert_eq!(
        failed.iter().map(|call| call["fields"]["ret"].as_i64().unwrap()).collect::<Vec<_>>(),
        [vec![-20; 3], vec![-2; 12]].concat()
    );
    let slow =
        trace(&["clock_nanosleep", "--where", "duration > 900000000"], "sleep 0; sleep 1").success().stdout;
    assert!(
        slow.lines().count() == 1
            && slow.contains(" clock_nanosleep(which_clock=0, ")
            && slow.contains(") = 0 <1."),
        "{slow}"
    );
    assert_eq!(traced(&["clock_nanosleep", "--where", "duration > 0.9s"], "sleep 0; sleep 1").len(), 1);
    for (filter, hint) in [("fd > 1ms", "fd takes no unit"), ("uservaddr == 127.0.0.1", "by daddr instead")] {
        let refused = trace(&["connect", "--where", filter], "true").exits_with(2);
        assert!(refused.stderr.contains(hint), "{}", refused.stderr);
    }
}

#[test]
fn tracing_starts_and_stops_on_other_events() {
    let triggers = [
        "--start-on",
        "openat if filename == /dev/null/x",
        "--stop-on",
        "syscalls:sys_exit_openat if ret == ENOENT",
    ];
    let calls = traced(&[&["openat,close"], &triggers[..]].concat(), &opens());
    let seen: Vec<_> = calls.iter().map(|call| call["error"].as_str().unwrap()).collect();
    assert_eq!(seen, ["ENOTDIR", "EBADF", "ENOTDIR", "EBADF", "ENOTDIR", "EBADF", "ENOENT"]);
}

#[test]
fn a_call_that_is_still_waiting_at_the_end_is_shown_without_a_result() {
    let folder = tempfile::tempdir().unwrap();
    let mut shell = Process::spawn(
        Command::new("sh").args(["-c", "mkfifo pipe; echo made; read go; read <pipe"]).current_dir(&folder),
    );
    shell.wait_for_stdout("made");
    let mut tracer = start_one_shot(&["trace", "openat", "--pid", &shell.pid().to_string()]);
    shell.send_line("go");
    wait_until("the call", || {
        std::fs::read_to_string(format!("/proc/{}/syscall", shell.pid()))
            .unwrap()
            .starts_with(&format!("{} ", libc::SYS_openat))
    });
    let output = tracer.stop(Signal::SIGINT).success().stdout;
    assert!(output.contains("filename=\"pipe\"") && output.ends_with(") = ?\n"), "{output}");
}

#[test]
fn the_run_ends_by_itself_at_the_last_event_or_when_nobody_reads() {
    let reader = Process::spawn(Command::new("sh").args(["-c", "while :; do cat /dev/null; done"]));
    let pid = reader.pid().to_string();
    let stopped = run_pilotlight(&[
        "trace",
        "sched:sched_process_exec",
        "--stop-on",
        "sched:sched_process_exec",
        "--pid",
        &pid,
    ])
    .success();
    assert_eq!(stopped.stdout.lines().count(), 1, "{}", stopped.stdout);
    let cut = run(Command::new("sh")
        .args(["-c", "$0 trace openat --pid $1 | head -n 2"])
        .arg(pilotlight_binary())
        .arg(&pid));
    assert_eq!(cut.success().stdout.lines().count(), 2);
}

#[test]
fn what_a_stalled_reader_makes_it_lose_is_counted() {
    let (calls, folder) = (200_000, tempfile::tempdir().unwrap());
    let command = format!(
        "dd if=/dev/zero of=/dev/null bs=1 count={calls} status=none; touch {}/over",
        folder.path().display()
    );
    let mut tracer = Command::new(pilotlight_binary());
    tracer.args(["trace", "write", "--where", "fd == 1", "--cpu-per-core", "off", "-c", &command]);
    let tracer = tracer.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the command", || folder.path().join("over").exists());
    let output = tracer.wait_with_output().unwrap();
    let (printed, log) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    let lost: usize =
        log.split(" events were lost").next().unwrap().rsplit(' ').next().unwrap().parse().expect(&log);
    assert_eq!(printed.lines().count() + lost, calls, "{log}");
}

#[test]
fn descriptors_and_offsets_keep_their_sign_and_constants_have_names() {
    let command = "perl -e 'syscall 3, -1; syscall 8, -1, -2, 2'";
    let text = trace(&["close,lseek", "--where", "fd == -1"], command).success().stdout;
    assert!(
        text.contains("close(fd=-1) = -9 EBADF") && text.contains("(fd=-1, offset=-2, whence=SEEK_END)"),
        "{text}"
    );
    assert_eq!(traced(&["lseek", "--where", "offset < 0 && whence == SEEK_END"], command).len(), 1);
    let mapped = trace(&["mmap", "--where", "fd == -1"], "true; ls /").success().stdout;
    assert!(mapped.contains("prot=PROT_READ|PROT_WRITE, flags=MAP_PRIVATE|MAP_ANONYMOUS, fd=-1"), "{mapped}");
}
