//! A cgroup of a test's own, named like a systemd unit, on cgroup v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{unique_name, wait_until};

const ROOT: &str = "/sys/fs/cgroup";

/// It is removed when dropped, which must be after its processes have ended.
pub struct Cgroup {
    /// Its name, which is the `unit` label.
    pub unit: String,
    /// That of the `cpu` controller comes first.
    directories: Vec<PathBuf>,
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

impl Cgroup {
    /// Makes one without limits.
    pub fn create() -> Self {
        let unit = format!("{}.service", unique_name("pl"));
        if is_unified() {
            fs::write(format!("{ROOT}/cgroup.subtree_control"), "+cpu").expect("the cpu controller");
        }
        let mounts = if is_unified() { &[""][..] } else { &["cpu", "pids", "unified"] };
        let directories: Vec<_> = mounts
            .iter()
            .map(|mount| Path::new(ROOT).join(mount))
            .filter(|root| root.exists())
            .map(|root| root.join(&unit))
            .collect();
        directories.iter().for_each(|directory| fs::create_dir(directory).expect("a new cgroup"));
        Self { unit, directories }
    }

    /// Allows this many milliseconds of CPU time in every 100.
    pub fn limit(&self, milliseconds: u32) {
        let file = if is_unified() { "cpu.max" } else { "cpu.cfs_quota_us" };
        fs::write(self.directories[0].join(file), format!("{milliseconds}000")).expect("a quota");
    }

    /// Moves a process here.
    pub fn add(&self, pid: u32) {
        for directory in &self.directories {
            fs::write(directory.join("cgroup.procs"), pid.to_string()).expect("moving a process");
        }
    }

    /// What `cpu.stat` says.
    pub fn throttled_seconds(&self) -> f64 {
        let (key, per_second) =
            if is_unified() { ("throttled_usec ", 1e6) } else { ("throttled_time ", 1e9) };
        let statistics = fs::read_to_string(self.directories[0].join("cpu.stat")).expect("cpu.stat");
        let value = statistics.lines().find_map(|line| line.strip_prefix(key)?.parse::<f64>().ok());
        value.expect("the throttled time") / per_second
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for directory in &self.directories {
            wait_until("the cgroup to empty", || fs::remove_dir(directory).is_ok());
        }
    }
}
