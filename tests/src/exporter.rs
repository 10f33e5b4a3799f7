//! Running the binary under test.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::http::{self, Response};
use crate::{Finished, Folded, Metrics, Process, pilotlight_binary, run, wait_until};

/// A command that runs pilotlight with these arguments.
pub fn pilotlight(arguments: &[&str]) -> Command {
    let mut command = Command::new(pilotlight_binary());
    command.args(arguments);
    command
}

/// Runs pilotlight to its end, whatever its exit code.
#[track_caller]
pub fn run_pilotlight(arguments: &[&str]) -> Finished {
    run(&mut pilotlight(arguments))
}

/// Starts a one-shot command and returns once it has attached.
/// `stop(Signal::SIGINT)` then gives its result.
#[track_caller]
pub fn start_one_shot(arguments: &[&str]) -> Process {
    let mut process = Process::spawn(&mut pilotlight(arguments));
    process.wait_for_stderr("pilotlight: running");
    process
}

/// A `pilotlight serve` that is ready, on a port of its own.
pub struct Exporter {
    /// The process, for its PID, its log and signals.
    pub process: Process,
    /// Where it listens.
    pub address: SocketAddr,
    directory: TempDir,
}

impl Exporter {
    /// Starts `serve` with this YAML as its config file.
    #[track_caller]
    pub fn start(config: &str) -> Self {
        Self::start_with(config, &[])
    }

    /// [`Self::start`] with more of `serve`'s flags.
    #[track_caller]
    pub fn start_with(config: &str, flags: &[&str]) -> Self {
        Self::launch(pilotlight(&["serve"]).args(flags), Some(config))
    }

    /// Runs a command that ends in `pilotlight serve` and its flags, such as one under `setpriv`
    /// or with its own environment. Appends `--listen` and, if there is one, `--config`.
    #[track_caller]
    pub fn launch(command: &mut Command, config: Option<&str>) -> Self {
        // Readable by all, for a `serve` that runs as another user.
        let directory = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o755))
            .tempdir()
            .expect("a temporary directory");
        if let Some(config) = config {
            let path = directory.path().join(CONFIG_FILE);
            fs::write(&path, config).expect("writing the config");
            command.arg("--config").arg(path);
        }
        let mut process = Process::spawn(command.args(["--listen", "127.0.0.1:0"]));
        let line = process.wait_for_stderr("listening on http");
        let address = announced_address(&line).unwrap_or_else(|| panic!("no address in {line:?}"));
        // The harness speaks no TLS, so a test of it waits for readiness with its own client.
        if line.contains("listening on http://") {
            wait_until("/-/ready", || {
                assert!(process.is_running(), "serve exited before it was ready");
                http::get(address, "/-/ready").is_ok_and(|response| response.status == 200)
            });
        }
        Self { process, address, directory }
    }

    /// The config file, which a test may rewrite.
    pub fn config_path(&self) -> PathBuf {
        self.directory.path().join(CONFIG_FILE)
    }

    /// Rewrites the config file and posts to `/-/reload`.
    #[track_caller]
    pub fn reload(&self, config: &str) -> Response {
        fs::write(self.config_path(), config).expect("writing the config");
        self.post("/-/reload", &[], &[])
    }

    /// The URL of a path that starts with `/`.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// A GET, whatever its status.
    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.get_with(path, &[])
    }

    /// A GET with headers, whatever its status.
    #[track_caller]
    pub fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Response {
        http::request(self.address, "GET", path, headers, &[]).expect("serve answers")
    }

    /// A POST, whatever its status.
    #[track_caller]
    pub fn post(&self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Response {
        http::request(self.address, "POST", path, headers, body).expect("serve answers")
    }

    /// One scrape of `/metrics`.
    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics::parse(&self.get("/metrics").ok().text())
    }

    /// `/status`.
    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        self.get("/status").ok().json()
    }

    /// Waits until the closed windows reach past a time, in seconds since 1970.
    #[track_caller]
    pub fn await_windows(&self, time: f64) {
        wait_until("the windows", || self.status()["history"]["until"].as_f64() > Some(time));
    }

    /// A profile route as folded stacks, such as `/debug/pprof/profile?since=1m`.
    #[track_caller]
    pub fn folded(&self, path: &str) -> Folded {
        let separator = if path.contains('?') { '&' } else { '?' };
        let response = self.get(&format!("{path}{separator}format=folded"));
        Folded::parse(&response.ok().text())
    }

    /// The PID of the process that reads files for it.
    #[track_caller]
    pub fn reader_pid(&self) -> u32 {
        crate::process::children_of(self.process.pid()).next().expect("a reader")
    }

    /// How many descriptors it has open, without its reader's.
    #[track_caller]
    pub fn descriptor_count(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.process.pid())).expect("the exporter runs").count()
    }

    /// Lets it open only `spare` more descriptors than it has now.
    #[track_caller]
    pub fn limit_descriptors(&self, spare: usize) {
        // The limit is on their numbers, among which there may be gaps.
        let is_free = |number: &usize| {
            std::fs::symlink_metadata(format!("/proc/{}/fd/{number}", self.process.pid())).is_err()
        };
        self.set_descriptor_limit((0..).filter(is_free).nth(spare).expect("a free number"));
    }

    /// Lets it open no descriptor, even after it has closed some.
    #[track_caller]
    pub fn forbid_descriptors(&self) {
        self.set_descriptor_limit(3);
    }

    #[track_caller]
    fn set_descriptor_limit(&self, limit: usize) {
        crate::sh(&format!("prlimit --pid {} --nofile={limit}:", self.process.pid()));
    }

    /// The log so far.
    pub fn log(&self) -> String {
        self.process.stderr()
    }

    /// Sends a signal and waits for the exit.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Finished {
        self.process.stop(signal)
    }
}

const CONFIG_FILE: &str = "pilotlight.yml";

fn announced_address(line: &str) -> Option<SocketAddr> {
    let (_, url) = line.split_once("://")?;
    let mut parts = url.split(|c: char| !c.is_ascii_digit() && c != '.' && c != ':');
    parts.next()?.parse().ok()
}
