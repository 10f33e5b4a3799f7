//! Breakpoints go only where they are wanted, and kill nobody twice.

use std::{
    fs::{self, File},
    os::unix::{fs::FileExt, process::ExitStatusExt},
    path::Path,
    process::Command,
};

use pilotlight_tests::{
    Exporter, Finished, Process, Signal, private_workload, run_pilotlight, start_one_shot, wait_until,
};

use crate::driver::*;

/// The bytes in which a process's code differs from its program's file.
fn breakpoints_in(pid: u32) -> usize {
    let (program, memory) = (format!("/proc/{pid}/exe"), File::open(format!("/proc/{pid}/mem")).unwrap());
    let (name, file) = (fs::read_link(&program).unwrap(), fs::read(&program).unwrap());
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let code = maps.lines().filter(|line| line.contains(" r-xp ") && line.ends_with(name.to_str().unwrap()));
    let differences = |line: &str| {
        let field = |index| usize::from_str_radix(line.split([' ', '-']).nth(index).unwrap(), 16).unwrap();
        let mut bytes = vec![0; field(1) - field(0)];
        memory.read_exact_at(&mut bytes, field(0) as u64).unwrap();
        bytes.iter().zip(&file[field(4)..]).filter(|(now, was)| now != was).count()
    };
    code.map(differences).sum()
}

fn probe(function: &str, program: &Path) -> String {
    format!("{EXACT}probes: [{{function: {function}, binary: {program:?}}}]")
}

/// Runs a `mover` for one round.
fn run_once(program: &Path) -> Finished {
    let mut mover = Process::spawn(&mut Command::new(program));
    mover.send_line("");
    mover.wait()
}

#[test]
fn with_a_pid_as_the_target_no_other_process_gets_a_breakpoint() {
    let program = private_workload("calls");
    let [mut target, mut earlier] = [(); 2].map(|()| Calls::start(&mut Command::new(&program)));
    let (path, pid) = (program.to_str().unwrap(), target.process.pid().to_string());
    let assert_alone = |target: &Calls, earlier: &Calls| {
        let later = Calls::start(&mut Command::new(&program));
        let found = [target, earlier, &later].map(|calls| breakpoints_in(calls.process.pid()) > 0);
        assert_eq!(found, [true, false, false]);
    };
    for (command, key) in
        [(["latency", "delay", "--binary", path], "count"), (["lines", path, "delay", "--blocks"], "calls")]
    {
        let flags = ["--pid", &pid, "--cpu-per-core", "off", "-o", "json"];
        let mut timer = start_one_shot(&[&command[..], &flags].concat());
        assert_alone(&target, &earlier);
        target.run("sleepers", 7, 1);
        assert_eq!(timer.stop(Signal::SIGINT).success().json()[key], 7);
        assert_eq!(breakpoints_in(target.process.pid()), 0);
    }

    let exporter = Exporter::start(&probe("delay", &program));
    earlier.begin("delay", 1, 600_000_000);
    wait_until("the call to begin", || status_of(&exporter, "delay")["in_progress"] == 1);
    exporter.reload(&format!("{}\ntargets: {{pids: [{pid}]}}", probe("delay", &program))).ok();
    assert_alone(&target, &earlier);
    target.run("delay", 100, 1);
    let metrics = exporter.metrics();
    assert_eq!((durations_of(&metrics, "delay").count, lost(&metrics, "detached")), (100.0, 1.0));
}

#[test]
fn a_targets_later_child_is_probed_and_the_status_says_that_it_was_late() {
    let program = private_workload("calls");
    let mut shell = Process::spawn(Command::new("sh").args(["-c", "read -r go; \"$0\"; exit"]).arg(&program));
    let exporter = Exporter::start_with(&probe("tick", &program), &["--pid", &shell.pid().to_string()]);
    shell.send_line("");
    wait_until("the warning", || {
        status_of(&exporter, "tick")["warnings"].to_string().contains("first calls")
    });
    shell.send_line("1 tick 100 0");
    shell.wait_for_stdout("done 1 ");
    assert_eq!(calls_of(&exporter.metrics(), "tick"), 100.0);
}

#[test]
fn a_result_warns_of_a_child_that_lived_for_a_moment_and_only_then() {
    let program = private_workload("calls");
    for (child, is_warned) in [("", false), ("(:);", true)] {
        let script = format!("read -r go; {child} echo over; read -r end");
        let mut shell = Process::spawn(Command::new("sh").args(["-c", &script]));
        let (binary, pid) = (program.display().to_string(), shell.pid().to_string());
        let mut timer =
            start_one_shot(&["latency", "tick", "--binary", &binary, "--pid", &pid, "-o", "json"]);
        shell.send_line("");
        shell.wait_for_stdout("over");
        let result = timer.stop(Signal::SIGINT).success().json();
        assert_eq!(result["warnings"].to_string().contains("first calls"), is_warned, "{result}");
    }
}

#[test]
fn a_target_whose_main_thread_has_ended_is_probed_all_the_same() {
    let program = private_workload("headless");
    let mut target = Process::spawn(&mut Command::new(&program));
    target.wait_for_stdout("round 0.");
    let exporter = Exporter::start_with(&probe("work", &program), &["--pid", &target.pid().to_string()]);
    target.send_line("");
    target.wait_for_stdout("round 1.");
    assert_eq!(calls_of(&exporter.metrics(), "work"), 100.0);
    assert!(status_of(&exporter, "work")["warnings"].to_string().contains("main thread has ended"));
}

#[test]
fn a_program_that_moves_its_code_to_huge_pages_lives_and_is_probed_once_it_has_started() {
    let program = private_workload("mover");
    let probes =
        format!("{{function: moved, binary: {program:?}}}, {{function: staying, binary: {program:?}}}");
    let exporter = Exporter::start(&format!("{EXACT}probes: [{probes}]"));
    assert!(status_of(&exporter, "moved")["warnings"].to_string().contains("huge pages"));
    let (mut mover, mut round) = (Process::spawn(&mut Command::new(&program)), 0);
    let mut calls_in_a_round = || {
        let before = calls_of(&exporter.metrics(), "staying");
        round += 1;
        mover.send_line("");
        mover.wait_for_stdout(&format!("round {round}."));
        calls_of(&exporter.metrics(), "staying") - before
    };
    wait_until("the process to be probed", || calls_in_a_round() > 0.0);
    assert_eq!(calls_in_a_round(), 100.0);
    run_once(&program).success();

    let path = program.to_str().unwrap();
    for command in [["latency", "moved", "--binary", path], ["lines", path, "moved", "--blocks"]] {
        let script = format!("echo | {path}");
        let log = run_pilotlight(&[&command[..], &["-c", &script]].concat()).success().stderr;
        assert!(log.contains("round 1.") && log.contains("huge pages"), "{log}");
    }
}

#[test]
fn a_program_that_only_the_linker_aligned_to_huge_pages_lives_too() {
    let program = private_workload("mover_linked");
    let exporter = Exporter::start(&probe("moved", &program));
    run_once(&program).success();
    assert!(status_of(&exporter, "moved")["warnings"].to_string().contains("huge pages"));
}

#[test]
fn after_one_process_has_died_at_a_copied_breakpoint_none_does_again() {
    let program = private_workload("mover_covert");
    let exporter = Exporter::start(&probe("moved", &program));
    assert_eq!(run_once(&program).status.signal(), Some(Signal::SIGTRAP as i32));
    wait_until("the probe to go down", || status_of(&exporter, "moved")["up"] == false);
    wait_until("the log", || exporter.log().contains("(mover_covert) copied its code"));
    run_once(&program).success();

    exporter.reload(&probe("moved, name: again", &program)).ok();
    assert!(status_of(&exporter, "again")["error"].as_str().unwrap().contains("detached for good"));
    run_once(&program).success();
    drop(exporter);

    let path = program.to_str().unwrap();
    for command in [["latency", "moved", "--binary", path], ["lines", path, "moved", "--blocks"]] {
        let mut timer = start_one_shot(&command);
        assert!(!run_once(&program).status.success());
        timer.wait_for_stderr("detached for good");
        run_once(&program).success();
    }
}

#[test]
fn a_go_program_that_lld_linked_gets_its_breakpoints_where_its_functions_are() {
    let program = private_workload("calls_go_lld");
    let path = program.to_str().unwrap();
    let flags = ["--binary", path, "-c", path, "--cpu-per-core", "off", "-o", "json"];
    let timed = run_pilotlight(&[&["latency", "main.(*Tree).Descend"], &flags[..]].concat()).success();
    assert!(timed.stderr.contains("caught 50") && timed.json()["count"] == 1000, "{timed:?}");
}
