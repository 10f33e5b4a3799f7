//! Each fault gives a message and a metric, and the measuring goes on.

use std::{fs, path::Path, process::Command};

use pilotlight_tests::{Exporter, Process, Signal, pilotlight, sh, wait_until, workload};
use tempfile::TempDir;

use crate::{CONFIG, await_windows, serve, spinner, windows};

#[track_caller]
fn await_failure(exporter: &Exporter, reason: &str, words: &str) {
    let failures = || exporter.metrics().value("pilotlight_storage_failures_total", &[("reason", reason)]);
    wait_until(reason, || failures() > 0.0 && exporter.log().contains(words));
    assert_eq!(exporter.metrics().value("pilotlight_storage_up", &[]), 0.0);
    assert!(exporter.status()["storage"]["error"].as_str().unwrap().contains(words));
    await_windows(exporter, 2);
    exporter.get("/-/ready").ok();
}

/// In a mount namespace of its own.
fn serve_after_mounting(what: &str, folder: &Path, target: &Process) -> Exporter {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &format!(r#"mount {what} "$0"; exec "$@""#)]).arg(folder);
    command.arg(pilotlight(&[]).get_program()).args(["serve", "--pid", &target.pid().to_string()]);
    Exporter::launch(command.arg("--data-dir").arg(folder), Some(CONFIG))
}

fn await_recovery(exporter: &Exporter) {
    wait_until("storing to go on", || exporter.metrics().value("pilotlight_storage_up", &[]) == 1.0);
}

#[test]
fn a_disk_that_fills_up_or_turns_read_only_gets_the_missed_windows_when_it_is_well_again() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let path = folder.path().display();
    let mut exporter = serve_after_mounting("-t tmpfs -o size=4m disk", folder.path(), &target);
    let inside =
        |script: &str| sh(&format!("nsenter --mount -t {} sh -c '{script}'", exporter.process.pid()));
    await_windows(&exporter, 2);

    inside(&format!("cat /dev/zero >{path}/ballast; true"));
    await_failure(&exporter, "full", "No space left on device");
    inside(&format!("rm {path}/ballast"));
    await_recovery(&exporter);

    // The lock keeps the whole file system from being remounted, as any file that is open for writing does.
    inside(&format!("mount --bind -o ro {path}/windows {path}/windows"));
    await_failure(&exporter, "read_only", "Read-only file system");
    inside(&format!("umount {path}/windows"));
    await_recovery(&exporter);

    let measured = windows(&exporter).len();
    wait_until("the missed windows", || inside(&format!("ls {path}/windows")).lines().count() >= measured);
    assert_eq!(exporter.metrics().sum("pilotlight_lost_total", &[("source", "storage")]), 0.0);
    assert_eq!(exporter.stop(Signal::SIGTERM).success().stderr.matches("again").count(), 2);
}

#[test]
fn a_folder_that_cannot_be_written_is_still_read() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let mut first = serve(folder.path(), &target, "");
    await_windows(&first, 2);
    let before = windows(&first);
    first.stop(Signal::SIGTERM).success();
    let second = serve_after_mounting(r#"--bind -o ro "$0""#, folder.path(), &target);
    await_failure(&second, "read_only", "Read-only file system");
    assert!(windows(&second).starts_with(&before));
}

#[test]
fn a_disk_that_never_answers_holds_up_neither_the_start_nor_the_stop() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let mut disk = Command::new(workload("hung_fs"));
    let mut disk =
        Process::spawn(disk.arg(workload("chain_static")).arg(folder.path()).args(["wait", "300000"]));
    disk.wait_for_stdout("ready");
    disk.signal(Signal::SIGUSR1);
    disk.wait_for_stdout("hung");
    let path = format!("/proc/{}/root{}/data", disk.pid(), folder.path().display());
    let mut exporter = serve(Path::new(&path), &target, "");
    await_failure(&exporter, "hung", "the disk has not answered");
    exporter.stop(Signal::SIGTERM).success();
    disk.stop(Signal::SIGKILL);
}

#[test]
fn a_second_exporter_measures_in_memory_and_takes_the_folder_when_it_is_free() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let mut first = serve(folder.path(), &target, "");
    let mut second = serve(folder.path(), &target, "");
    await_failure(&second, "in_use", "another pilotlight is using it");
    first.stop(Signal::SIGTERM).success();
    await_recovery(&second);
    await_windows(&second, 2);
    second.stop(Signal::SIGTERM).success();
    let stored = windows(&serve(folder.path(), &target, ""));
    assert!(stored.len() > 4 && stored.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{stored:?}");
}

#[test]
fn damaged_files_and_a_killed_reader_process_cost_only_what_was_damaged() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let mut first = serve(folder.path(), &target, "");
    await_windows(&first, 4);
    let before = windows(&first);
    first.stop(Signal::SIGTERM).success();
    let oldest = sh(&format!("ls {}/windows/*.gz | head -n 1", folder.path().display()));
    for path in [
        Path::new(oldest.trim()),
        &folder.path().join("state.json"),
        &folder.path().join("incidents/20270102T031210Z-5c5df49d.json"),
    ] {
        fs::write(path, "\0\0 not what was written").unwrap();
    }

    let second = serve(folder.path(), &target, "");
    assert!(windows(&second).starts_with(&before[1..]));
    let answer = second.get("/debug/pprof/profile?since=1h&format=folded").ok();
    assert!(
        answer.text().contains("main") && answer.header("pilotlight-incomplete").unwrap().contains("damaged")
    );
    let damaged =
        || second.metrics().value("pilotlight_lost_total", &[("source", "storage"), ("reason", "damaged")]);
    wait_until("the log", || damaged() == 3.0 && second.log().matches("is damaged").count() == 3);

    sh(&format!("kill -KILL {}", second.reader_pid()));
    await_windows(&second, 2);
    let measured = windows(&second).len();
    wait_until("storing to go on", || {
        fs::read_dir(folder.path().join("windows")).unwrap().count() > measured + 1
    });
}
