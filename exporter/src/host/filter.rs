//! Keeps the kernel's target filters in step with the config and with the node.

use std::{fs, sync::Arc};

use anyhow::{Result, ensure};
use pilotlight_bpf::{
    Shared,
    shared::{Filter, Target},
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::workloads::Workloads;
use crate::config::targets::Targets;

/// The kinds of filter that `targets` asks for.
pub fn kinds(targets: &Targets) -> Vec<Filter> {
    let wanted = [
        (Filter::Pid, !targets.pids.is_empty()),
        (Filter::Comm, !targets.comms.is_empty()),
        (Filter::Cgroup, !targets.cgroups.is_empty()),
        (Filter::Workload, targets.names_places()),
    ];
    wanted.into_iter().filter_map(|(kind, wanted)| wanted.then_some(kind)).collect()
}

/// The values of the filters.
pub struct Filters {
    bpf: Arc<Shared>,
    workloads: Arc<Workloads>,
    targets: Targets,
    cgroups: FxHashSet<Target>,
    /// Listed processes that had ended at the last refresh.
    ended: Vec<u32>,
    ever_matched: bool,
}

impl Filters {
    /// Lists the names, the processes with their descendants, and the cgroups that exist now.
    pub fn apply(bpf: Arc<Shared>, workloads: Arc<Workloads>, targets: &Targets) -> Result<Self> {
        for comm in &targets.comms {
            // The kernel keeps 15 bytes of a name.
            let mut name = [0; 16];
            name.iter_mut().zip(comm.bytes().take(15)).for_each(|(slot, byte)| *slot = byte);
            bpf.add_target(Target::Comm(name))?;
        }
        let mut pids: Vec<u32> = Vec::new();
        for wanted in &targets.pids {
            let process = status_field(wanted.0, "Tgid:");
            ensure!(process.is_some(), "no process has the PID {}", wanted.0);
            pids.extend(process);
        }
        // Each is listed before its children are looked for, so that no fork falls in between.
        pids.iter().try_for_each(|&pid| bpf.add_target(Target::Pid(pid)))?;
        let mut children = if pids.is_empty() { FxHashMap::default() } else { children_by_parent() };
        while let Some(pid) = pids.pop() {
            bpf.add_target(Target::Pid(pid))?;
            pids.extend(children.remove(&pid).unwrap_or_default());
        }
        let (targets, cgroups, ended) = (targets.clone(), FxHashSet::default(), Vec::new());
        let mut filters = Self { bpf, workloads, targets, cgroups, ended, ever_matched: false };
        filters.refresh();
        Ok(filters)
    }

    /// Whether [`Self::refresh`] has anything to follow.
    pub fn can_change(&self) -> bool {
        self.names_cgroups() || !self.targets.pids.is_empty()
    }

    /// Whether cgroups, pods or containers are asked for.
    pub fn names_cgroups(&self) -> bool {
        !self.targets.cgroups.is_empty() || self.targets.names_places()
    }

    /// Whether any cgroup, pod or container that was asked for has been seen.
    pub fn found_cgroups(&self) -> bool {
        self.ever_matched
    }

    /// Picks up cgroups and pods that have appeared, and forgets those and the processes that are gone.
    pub fn refresh(&mut self) {
        let by_path = self.targets.cgroups.iter().flat_map(|path| self.workloads.resolve(path));
        let mut now: FxHashSet<_> =
            by_path.map(|cgroup| Target::Cgroup { id: cgroup.id, v1: cgroup.v1 }).collect();
        if self.targets.names_places() {
            now.extend(
                self.workloads
                    .matching(&self.targets)
                    .iter()
                    .map(|cgroup| Target::Workload { id: cgroup.id, v1: cgroup.v1 }),
            );
        }
        self.cgroups.difference(&now).for_each(|&gone| self.bpf.remove_target(gone));
        now.retain(|target| self.cgroups.contains(target) || self.bpf.add_target(*target).is_ok());
        self.ever_matched |= !now.is_empty();
        self.cgroups = now;

        if !self.targets.pids.is_empty() {
            // A child is listed a moment before /proc shows it, so it has to be missing twice.
            let missing = |pid: &u32| !fs::exists(format!("/proc/{pid}")).unwrap_or(true);
            self.ended.drain(..).filter(missing).for_each(|pid| self.bpf.remove_target(Target::Pid(pid)));
            self.ended = self.bpf.target_pids().into_iter().filter(missing).collect();
        }
    }
}

/// The last number on a line of `/proc/PID/status`.
pub(crate) fn status_field(pid: u32, name: &str) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next_back()?.parse().ok())
}

fn children_by_parent() -> FxHashMap<u32, Vec<u32>> {
    let mut children: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Some(parent) = status_field(pid, "PPid:") {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}
