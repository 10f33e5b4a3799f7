//! Which systemd unit, container and pod a cgroup belongs to, from what lies on this node.

mod hierarchy;
mod index;
mod kubelet;
mod naming;
mod node_files;
pub mod path;
mod runtime;
mod stalls;
#[cfg(test)]
mod tests;

use std::fs;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use self::hierarchy::Hierarchy;
use self::index::Index;
use self::naming::{Resolver, SHORT_ID};
use self::node_files::NodeFiles;
use self::path::CgroupPath;
pub use self::stalls::Stalls;
use super::Host;
use crate::{config::targets::Targets, model::Workload};

/// A cgroup, by the id that the kernel gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cgroup {
    pub id: u64,
    /// Whether it is of the v1 controller in use, and not of the unified hierarchy.
    pub v1: bool,
}

/// The node's cgroups and their names. Look-ups are cached, and rescan when they must.
pub struct Workloads {
    files: NodeFiles,
    hierarchy: Arc<Hierarchy>,
    index: Mutex<Index>,
    nowhere: Arc<Workload>,
}

impl Workloads {
    /// Finds the cgroup hierarchy.
    pub fn discover(host: &Host) -> Self {
        let files = NodeFiles::discover(host);
        let hierarchy = Arc::new(Hierarchy::discover(&files));
        let index = Index::new(hierarchy.clone(), Resolver::new(files.clone(), &[]), Instant::now());
        Self { files, hierarchy, index: Mutex::new(index), nowhere: Arc::default() }
    }

    /// Names every cgroup again, searching these runtimes; with none, all.
    pub fn set_runtimes(&self, runtimes: &[String]) {
        let resolver = Resolver::new(self.files.clone(), runtimes);
        *self.index.lock() = Index::new(self.hierarchy.clone(), resolver, Instant::now());
    }

    /// The v1 controller, such as `pids`, whose ids the BPF programs report; `None` for v2.
    pub fn controller(&self) -> Option<&'static str> {
        self.hierarchy.controller()
    }

    /// The workload of a cgroup id from `task_cgroup_id`. Called for every stack, so a hit is cheap.
    pub fn of_cgroup(&self, id: u64) -> Arc<Workload> {
        let workload = self.index.lock().workload(id, Instant::now());
        workload.unwrap_or_else(|| self.nowhere.clone())
    }

    /// The workload of a running process.
    pub fn of_process(&self, pid: u32) -> Arc<Workload> {
        let memberships =
            fs::read_to_string(self.files.host.proc(format_args!("{pid}/cgroup"))).unwrap_or_default();
        let path = self.hierarchy.path_in(&memberships);
        let id = path.and_then(|path| self.index.lock().find_process(pid, path, Instant::now()));
        id.map_or_else(|| self.nowhere.clone(), |id| self.of_cgroup(id))
    }

    /// What the kernel has counted for each cgroup of the workloads that `wanted` accepts.
    pub fn stalls(&self, wanted: impl Fn(&Workload) -> bool) -> Vec<(u64, Arc<Workload>, Stalls)> {
        let all = self.index.lock().existing(Instant::now());
        stalls::read(&self.hierarchy, &all, wanted)
    }

    /// The cgroups that a path names now: `/sys/fs/cgroup/...`, or a path within the hierarchy.
    pub fn resolve(&self, path: &str) -> Vec<Cgroup> {
        self.hierarchy.resolve(path)
    }

    /// The cgroups of the pods and containers that match `namespaces`, `pods` and `containers`
    /// now. Called several times a second while there are such targets.
    pub fn matching(&self, targets: &Targets) -> Vec<Cgroup> {
        let wanted = |path: &str, workload: &Workload| is_target(targets, path, workload);
        let ids = self.index.lock().select(Instant::now(), wanted);
        let v1 = self.hierarchy.controller().is_some();
        ids.into_iter().map(|id| Cgroup { id, v1 }).collect()
    }
}

fn is_target(targets: &Targets, path: &str, workload: &Workload) -> bool {
    let is_own_id = |id: &String| {
        let has_id = |path: CgroupPath| path.containers.iter().any(|it| it.id.starts_with(id));
        id.len() >= SHORT_ID && path.contains(id) && has_id(CgroupPath::parse(path))
    };
    targets.names_workloads()
        && allows(&targets.namespaces, &workload.namespace)
        && allows(&targets.pods, &workload.pod)
        && (allows(&targets.containers, &workload.container) || targets.containers.iter().any(is_own_id))
}

/// A pattern is a name, or the start of one and `*`. No patterns allow anything.
fn allows(patterns: &[String], name: &str) -> bool {
    let matches = |pattern: &String| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    };
    patterns.is_empty() || (!name.is_empty() && patterns.iter().any(matches))
}
