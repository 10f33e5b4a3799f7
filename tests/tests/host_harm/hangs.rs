//! Files, logs and crowds that would hold pilotlight up.

use std::{
    fs::{self, File},
    io::Write,
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    process::Command,
};

use pilotlight_tests::{
    Exporter, Metrics, Process, Signal, eventually, http, pilotlight_binary, private_workload, sh,
    unique_name, wait_until, workload,
};
use tempfile::TempDir;

use crate::{
    driver::{Calls, status_of},
    path_of,
    watched::{HISTORY, Watched},
};

#[test]
fn a_hung_file_system_costs_its_own_file_its_names_and_nothing_else() {
    let folder = TempDir::new().unwrap();
    let mut server = Command::new(workload("hung_fs"));
    let mut server =
        Process::spawn(server.arg(workload("chain_static")).arg(folder.path()).args(["wait", "300000"]));
    server.wait_for_stdout("ready");
    server.signal(Signal::SIGUSR1);
    server.wait_for_stdout("hung");
    server.send_line("");
    let local = Process::spawn(Command::new(workload("chain")).args(["plain", "300000"]));
    let config = format!(
        "window: 500ms\ntargets: {{pids: [{}, {}]}}\nprobes: [{{function: outer, binary: {}/program}}]",
        server.pid(),
        local.pid(),
        folder.path().display()
    );
    let mut exporter = Exporter::start(&config);
    wait_until("samples of both, and the names of the local one", || {
        let profile = exporter.folded("/debug/pprof/profile?seconds=1");
        let named =
            profile.count(|stack| stack.comm == "chain" && stack.has_chain(&["_start", "main", "leaf"]));
        named > 0 && profile.count(|stack| stack.comm == "program") > 0
    });
    let metrics = exporter.metrics();
    let lost =
        |source, reason| metrics.value("pilotlight_lost_total", &[("source", source), ("reason", reason)]);
    assert!(lost("symbols", "timeout") > 0.0 && lost("cpu", "ring_full") + lost("cpu", "queue_full") == 0.0);
    assert_eq!(status_of(&exporter, "outer")["up"], false);
    exporter.reload(&config).ok();
    exporter.get("/-/healthy").ok();
    assert!(exporter.stop(Signal::SIGTERM).success().stderr.contains("has not answered"));
    // Only the server's end frees its program.
    server.stop(Signal::SIGKILL);
}

#[test]
fn a_reader_process_that_is_killed_is_replaced() {
    let mut watched = Watched::start("cpu: {frequency: 199}");
    sh(&format!("kill -KILL {}", watched.exporter.reader_pid()));
    wait_until("named stacks", || {
        watched.run(&format!("{} plain 300", path_of("chain")));
        watched.exporter.folded(HISTORY).count(|stack| stack.has_chain(&["_start", "main", "leaf"])) > 0
    });
}

/// An exporter whose log goes elsewhere, so that its address has to be known beforehand.
struct Unheard {
    process: Process,
    address: SocketAddr,
}

impl Unheard {
    fn start(config: &Path, log: &Path) -> Self {
        let address = http::free_address();
        let mut serve = Command::new("sh");
        serve
            .args(["-c", r#"exec 2>"$0" "$@""#])
            .arg(log)
            .arg(pilotlight_binary())
            .args(["serve", "--config"]);
        serve.arg(config).args(["--listen", &address.to_string(), "--comm", &unique_name("no")]);
        let process = Process::spawn(&mut serve);
        wait_until("/-/ready", || http::get(address, "/-/ready").is_ok_and(|answer| answer.status == 200));
        Self { process, address }
    }

    fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        Metrics::parse(&http::get(self.address, "/metrics").unwrap().ok().text()).value(name, labels)
    }

    /// Has reloads write to the log until a line of it is lost.
    fn assert_loses_lines(&self, reason: &str) {
        wait_until("a lost line", || {
            (0..50).for_each(|_| drop(http::request(self.address, "POST", "/-/reload", &[], &[]).unwrap()));
            self.metric("pilotlight_lost_total", &[("source", "log"), ("reason", reason)]) > 0.0
        });
    }
}

/// A config file, a FIFO, and that FIFO open at both ends.
fn config_and_fifo(folder: &TempDir, config: &str) -> (std::path::PathBuf, std::path::PathBuf, File) {
    let [file, fifo] = ["config.yml", "log"].map(|name| folder.path().join(name));
    fs::write(&file, config).unwrap();
    sh(&format!("mkfifo {}", fifo.display()));
    let open = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo).unwrap();
    (file, fifo, open)
}

#[test]
fn a_log_that_is_closed_or_on_a_full_disk_loses_only_its_lines() {
    let folder = TempDir::new().unwrap();
    let (config, fifo, reader) = config_and_fifo(&folder, "{}");
    let exporters = [Unheard::start(&config, &fifo), Unheard::start(&config, "/dev/full".as_ref())];
    drop(reader);
    for mut exporter in exporters {
        exporter.assert_loses_lines("write_failed");
        exporter.process.stop(Signal::SIGTERM).success();
    }
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_the_budget_nor_a_writer_nor_the_exit() {
    let (folder, program) = (TempDir::new().unwrap(), private_workload("calls"));
    let (config, fifo, mut pipe) =
        config_and_fifo(&folder, &format!("probes: [{{function: tick, binary: {program:?}}}]"));
    while pipe.write(b".").is_ok() {}
    let mut exporter = Unheard::start(&config, &fifo);
    fs::write(&config, format!("{}: 1", "unknown".repeat(100))).unwrap();
    exporter.assert_loses_lines("queue_full");

    let mut calls = Calls::start(&mut Command::new(&program));
    calls.begin("paced", 600_000, 100_000_000);
    wait_until("the budget", || exporter.metric("pilotlight_coverage_ratio", &[("name", "tick")]) < 0.5);
    drop(calls);
    // The kernel would break the lease itself after 45 s.
    sh(&format!("timeout 40 tee -a {} </dev/null", program.display()));
    exporter.process.stop(Signal::SIGTERM).success();
}

#[test]
fn the_health_check_fails_while_a_thread_makes_no_progress() {
    let exporter = Exporter::start_with("{}", &["--comm", &unique_name("no")]);
    exporter.get("/-/healthy").ok();
    let found = sh(&format!("grep -lx drain /proc/{}/task/*/comm", exporter.process.pid()));
    let mut holder = Process::spawn(Command::new(workload("freeze")).arg(found.split('/').nth(4).unwrap()));
    let answer =
        eventually("ill health", || Some(exporter.get("/-/healthy")).filter(|answer| answer.status != 200));
    assert!(
        answer.status == 503 && answer.text().contains("the drain thread has made no progress"),
        "{}",
        answer.text()
    );
    holder.wait().success();
    wait_until("health", || exporter.get("/-/healthy").status == 200);
}

mod alone {
    use super::*;

    #[test]
    fn among_a_thousand_runnable_processes_at_most_one_sample_in_twenty_is_lost() {
        let mut crowd = Process::spawn(Command::new(workload("crowd")).args(["1000", "10"]));
        crowd.wait_for_stdout("ready");
        let exporter =
            Exporter::start_with("window: 1s\ncpu: {frequency: 499}", &["--pid", &crowd.pid().to_string()]);
        crowd.send_line("");
        crowd.wait().success();
        let watched = Watched { shell: crowd, exporter };
        let (kept, lost) = (
            watched.settled().total() as f64,
            watched.lost("cpu", "ring_full") + watched.lost("cpu", "queue_full"),
        );
        assert!(kept > 1000.0 && lost <= 0.05 * (kept + lost), "{kept} kept, {lost} lost");
    }
}
