//! The workload `waits`, and profiles of it.

use std::{collections::BTreeMap, env, fmt, fs, path::PathBuf, process::Command, sync::LazyLock};

use pilotlight_tests::{Process, Signal, sh, start_one_shot, target_dir, wait_until, workload};
use serde_json::Value;

pub const RUNQUEUE: &str = "pilotlight_runqueue_wait_seconds_total";

/// A folder on a block device. A guest has none of its own.
static DISK: LazyLock<PathBuf> = LazyLock::new(|| {
    if env::var_os("PILOTLIGHT_GUEST").is_none() {
        return target_dir();
    }
    let folder = sh("mktemp -d").trim().to_owned();
    sh(&format!(
        "modprobe loop; truncate -s 32M {folder}.img; mkfs.ext4 -q {folder}.img; mount -o loop {folder}.img {folder}"
    ));
    folder.into()
});

/// What a job says of itself, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Job {
    pub calls: f64,
    pub asleep: f64,
    pub runqueue: f64,
}

/// The workload, waiting to begin.
pub struct Waits {
    pub process: Process,
}

impl Waits {
    pub fn start(seconds: f64, jobs: &[&str]) -> Self {
        let mut command = Command::new(workload("waits"));
        let mut process =
            Process::spawn(command.arg(seconds.to_string()).args(jobs).env("WAITS_DIR", &*DISK));
        process.wait_for_stdout("ready");
        Self { process }
    }

    pub fn pid(&self) -> String {
        self.process.pid().to_string()
    }

    /// `profile offcpu` of it, attached.
    pub fn profiler(&self, flags: &[&str]) -> Process {
        start_one_shot(&[&["profile", "offcpu", "-o", "json", "--pid", &self.pid()], flags].concat())
    }

    pub fn begin(&mut self) {
        self.process.send_line("go");
    }

    /// Stops it, and waits until all its threads have.
    pub fn halt(&self) {
        self.process.signal(Signal::SIGSTOP);
        wait_until("every thread to stop", || self.of_threads("stat").all(|text| text.contains(") T ")));
    }

    /// The sum of a field, counted from 0, of a file that each living thread has in `/proc`.
    pub fn sum_over_threads(&self, file: &str, field: usize) -> f64 {
        self.of_threads(file).map(|text| text.split(' ').nth(field).unwrap().parse::<f64>().unwrap()).sum()
    }

    fn of_threads(&self, file: &str) -> impl Iterator<Item = String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        threads.map(move |thread| fs::read_to_string(thread.path().join(file)).unwrap())
    }

    /// Runs the jobs to their end. Those of one name are summed.
    pub fn run(&mut self) -> BTreeMap<String, Job> {
        self.begin();
        self.jobs()
    }

    /// The same for jobs that have begun.
    pub fn jobs(&mut self) -> BTreeMap<String, Job> {
        self.process.wait_for_stdout("done");
        let mut jobs = BTreeMap::<_, Job>::new();
        for line in self.process.stdout().lines() {
            if let [name, calls, asleep, runqueue] = line.split(' ').collect::<Vec<_>>()[..] {
                let (job, number) =
                    (jobs.entry(name.into()).or_default(), |text: &str| text.parse::<f64>().unwrap());
                job.calls += number(calls);
                job.asleep += number(asleep) / 1e9;
                job.runqueue += number(runqueue) / 1e9;
            }
        }
        jobs
    }
}

/// The output of `profile offcpu -o json`.
pub struct Waited(pub Vec<Value>);

impl Waited {
    pub fn parse(text: &str) -> Self {
        Self(serde_json::from_str(text).unwrap())
    }

    /// The stacks with this function, in this state or with "" in any.
    pub fn at<'a>(&'a self, function: &'a str, state: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(move |stack| {
            let mut frames =
                ["user_stack", "kernel_stack"].into_iter().flat_map(|side| stack[side].as_array().unwrap());
            frames.any(|frame| frame == function) && (state.is_empty() || stack["state"] == state)
        })
    }

    pub fn seconds(&self, function: &str, state: &str) -> f64 {
        self.at(function, state).map(|stack| stack["ns"].as_f64().unwrap() / 1e9).sum()
    }

    pub fn waits(&self, function: &str, state: &str) -> f64 {
        self.at(function, state).map(|stack| stack["count"].as_f64().unwrap()).sum()
    }
}

impl fmt::Display for Waited {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().rev().take(15).try_for_each(|stack| writeln!(out, "{stack}"))
    }
}

#[track_caller]
pub fn assert_near(what: &str, found: f64, expected: f64, tolerance: f64) {
    println!("{what}: {found:.4}, expected {expected:.4}");
    assert!((found - expected).abs() <= tolerance, "{what}: {found}, expected {expected} within {tolerance}");
}
