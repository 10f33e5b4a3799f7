//! Binaries that come late, are replaced, or lie in a container.

use std::{fs, path::Path, process::Command};

use pilotlight_tests::{Exporter, copy_program, private_workload, wait_until, workload};
use tempfile::TempDir;

use crate::{driver::*, probes_in};

fn probe_tick_in(binary: &Path) -> Exporter {
    Exporter::start(&format!("{EXACT}{}", probes_in(binary, &["function: tick"])))
}

/// Waits until a call by `calls` is counted, then asserts that the next 100 are, exactly.
fn assert_gets_probed(exporter: &Exporter, calls: &mut Calls) {
    let counted = || durations_of(&exporter.metrics(), "tick").count;
    let before = counted();
    wait_until("the probe to attach", || {
        calls.run("tick", 1, 0);
        counted() > before
    });
    let before = counted();
    calls.run("tick", 100, 0);
    assert_eq!(counted(), before + 100.0);
}

#[test]
fn a_binary_that_appears_or_is_replaced_is_probed_and_its_old_processes_stay_so() {
    let directory = TempDir::new().unwrap();
    let (path, next) = (directory.path().join("server"), directory.path().join("next"));
    let exporter = probe_tick_in(&path);
    assert_eq!(exporter.metrics().value("pilotlight_probe_up", &[("probe", "tick")]), 0.0);
    assert!(status_of(&exporter, "tick")["error"].as_str().unwrap().contains("when it appears"));

    copy_program(workload("calls"), &path);
    let mut old = Calls::start(&mut Command::new(&path));
    assert_gets_probed(&exporter, &mut old);

    copy_program(workload("calls_other"), &next);
    fs::rename(&next, &path).unwrap();
    assert_gets_probed(&exporter, &mut Calls::start(&mut Command::new(&path)));
    assert_gets_probed(&exporter, &mut old);

    drop(old);
    wait_until("the replaced file to be closed", || {
        let pids = [exporter.process.pid(), exporter.reader_pid()];
        let open =
            pids.into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten());
        !open.filter_map(|fd| fs::read_link(fd.path()).ok()).any(|file| file.ends_with("server (deleted)"))
    });
}

#[test]
fn a_binary_that_is_rewritten_in_place_never_meets_the_old_breakpoints() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("server");
    copy_program(workload("calls"), &path);
    let everywhere = ["tick", "delay", "branch", "recurse", "main"].map(|name| format!("function: {name}"));
    let probes = probes_in(&path, &everywhere.each_ref().map(String::as_str));
    let exporter = Exporter::start(&format!("{EXACT}{probes}"));

    copy_program(workload("calls_other"), &path);
    let mut calls = Calls::start(&mut Command::new(&path));
    for action in ["branch", "recurse", "change_cpu", "callers"] {
        assert_eq!(calls.run(action, 6, 1).calls, 6.0);
    }
    assert_gets_probed(&exporter, &mut calls);
}

#[test]
fn a_binary_that_exists_only_in_another_mount_namespace_is_probed() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("server");
    let exporter = probe_tick_in(&path);
    let script = r#"mount -t tmpfs none "$1"; cp "$2" "$1/server"; exec "$1/server""#;
    let mut container = Command::new("unshare");
    container.args(["--mount", "sh", "-ec", script, "sh"]).arg(directory.path()).arg(workload("calls"));
    let mut calls = Calls::start(&mut container);
    assert!(!path.exists());
    assert_gets_probed(&exporter, &mut calls);
}

#[test]
fn a_missing_function_or_a_file_that_is_no_program_takes_down_that_probe_alone() {
    let text = "{name: text, function: f, binary: /etc/passwd}, {name: folder, function: f, binary: /etc}";
    let probes = probes_in(&private_workload("calls"), &["function: recurze", "function: tick"]);
    let exporter = Exporter::start(&format!("{EXACT}{}", probes.replace('[', &format!("[{text}, "))));
    for (probe, cause) in
        [("recurze", "did you mean recurse"), ("text", "not an ELF"), ("folder", "regular file")]
    {
        let status = status_of(&exporter, probe);
        assert!(status["up"] == false && status["error"].as_str().unwrap().contains(cause), "{status}");
    }
    assert_gets_probed(&exporter, &mut Calls::start(&mut Command::new(private_workload("calls"))));
}
