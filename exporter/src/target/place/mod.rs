//! Which systemd unit, container and pod a cgroup belongs to, from what lies on this node.

use std::sync::Arc;

use crate::config::targets::Targets;

/// Where a task runs. What does not apply is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub unit: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

/// A cgroup, by the id that the kernel gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cgroup {
    pub id: u64,
    /// Whether it is of the v1 controller in use, and not of the unified hierarchy.
    pub v1: bool,
}

/// The node's cgroups and their names. Look-ups are cached, and rescan when they must.
pub struct Places;

impl Places {
    /// Finds the cgroup hierarchy. `runtimes` narrows the search; empty means all.
    pub fn discover(_runtimes: &[String]) -> Arc<Self> {
        Arc::new(Self)
    }

    /// The v1 controller, such as `pids`, whose ids the BPF programs report; `None` for v2.
    pub fn controller(&self) -> Option<String> {
        None
    }

    /// The place of a cgroup id from `task_cgroup_id`. Called for every stack, so a hit is cheap.
    pub fn of_cgroup(&self, _id: u64) -> Arc<Place> {
        Arc::default()
    }

    /// The place of a running process.
    pub fn of_process(&self, _pid: u32) -> Arc<Place> {
        Arc::default()
    }

    /// The cgroups that a path names now: `/sys/fs/cgroup/...`, or a path within the hierarchy.
    pub fn resolve(&self, _path: &str) -> Vec<Cgroup> {
        Vec::new()
    }

    /// The cgroups of the containers that match `namespaces`, `pods` and `containers` now. Called
    /// several times a second while there are such targets.
    pub fn matching(&self, _targets: &Targets) -> Vec<Cgroup> {
        Vec::new()
    }
}
