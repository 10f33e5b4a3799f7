//! Keeps the kernel's target filters in step with the config and with the node.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use pilotlight_bpf::{
    shared::Adoption,
    targets::{Filter, Target, TargetSet},
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;

use super::{Collector, Context, Settings, Status, breakpoints::TargetProcesses};
use crate::{
    config,
    host::Host,
    model::{Health, Metrics},
};

/// How soon a new pod or cgroup becomes a target.
const CGROUP_REFRESH: Duration = Duration::from_millis(200);
/// How soon a process that has ended frees its place in the filter.
const PID_REFRESH: Duration = Duration::from_secs(2);

/// The collector of the `targets` section. It measures nothing, and tells the others whom to.
pub struct Targets {
    context: Arc<Context>,
    wanted: config::targets::Targets,
    /// `None` while every task is a target.
    filters: Option<Filters>,
    /// Cgroups and descendants for which the set had no room, each time that they were tried.
    refused: u64,
}

/// The values of the filters.
pub struct Filters {
    set: Arc<TargetSet>,
    adoption: Option<Arc<Adoption>>,
    cgroups: FxHashSet<Target>,
    /// Listed processes that had ended at the last look.
    ended: Vec<u32>,
    has_found_cgroups: bool,
}

impl Collector for Targets {
    const NAME: &str = "targets";
    /// `None` if nothing changes.
    type Change = Option<(config::targets::Targets, Option<Filters>)>;

    fn new(context: Arc<Context>) -> Self {
        Self { context, wanted: config::targets::Targets::default(), filters: None, refused: 0 }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change> {
        let wanted = &settings.config.targets;
        if *wanted == self.wanted {
            return Ok(None);
        }
        let filters = (!wanted.is_empty()).then(|| self.list(wanted)).transpose()?;
        Ok(Some((wanted.clone(), filters)))
    }

    fn commit(&mut self, change: Self::Change) {
        let Some((wanted, mut filters)) = change else { return };
        if wanted.runtimes != self.wanted.runtimes {
            self.context.workloads.set_runtimes(&wanted.runtimes);
        }
        if let Some(filters) = &mut filters {
            self.refused += filters.follow_cgroups(&self.context, &wanted);
        }
        if let Err(error) = self.context.bpf.use_targets(filters.as_ref().map(|filters| &*filters.set)) {
            tracing::error!("cannot apply the targets: {error:#}");
        }
        // The kernel lists new children from here on, so no fork falls in between.
        self.refused += filters.as_ref().map_or(0, |filters| filters.add_descendants(&self.context.host));
        let by_pid = filters.as_ref().filter(|_| !wanted.pids.is_empty());
        let processes =
            |filters: &Filters| TargetProcesses { set: filters.set.clone(), command: wanted.command.clone() };
        self.context.breakpoints.set_targets(by_pid.map(processes));
        (self.wanted, self.filters) = (wanted, filters);
    }

    fn tick(&mut self) -> Option<Duration> {
        let filters = self.filters.as_mut()?;
        self.refused += filters.follow_cgroups(&self.context, &self.wanted);
        if !self.wanted.pids.is_empty() {
            filters.forget_ended(&self.context.host);
        }
        let by_pid = (!self.wanted.pids.is_empty()).then_some(PID_REFRESH);
        names_cgroups(&self.wanted).then_some(CGROUP_REFRESH).or(by_pid)
    }

    fn metrics(&self, out: &mut Metrics) {
        out.lost("targets", "map_full", self.context.bpf.targets_lost() + self.refused);
    }

    fn status(&self, out: &mut Status) {
        let has_found = self.filters.as_ref().is_some_and(|filters| filters.has_found_cgroups);
        let matched = has_found || !names_cgroups(&self.wanted);
        out.insert("targets".into(), json!({"filtered": self.filters.is_some(), "matched": matched}));
    }

    fn check(_: &Arc<Context>, _: &Arc<Settings>) -> Vec<Health> {
        Vec::new()
    }
}

impl Targets {
    /// A new set with the names and the processes.
    fn list(&self, wanted: &config::targets::Targets) -> Result<Filters> {
        let kinds = [
            (Filter::Pid, !wanted.pids.is_empty()),
            (Filter::Comm, !wanted.comms.is_empty()),
            (Filter::Cgroup, !wanted.cgroups.is_empty()),
            (Filter::Workload, wanted.names_workloads()),
        ];
        let kinds: Vec<_> =
            kinds.into_iter().filter_map(|(kind, is_wanted)| is_wanted.then_some(kind)).collect();
        let set = Arc::new(TargetSet::new(&kinds)?);
        for comm in &wanted.comms {
            // The kernel keeps 15 bytes of a name.
            let mut name = [0; 16];
            name.iter_mut().zip(comm.bytes().take(15)).for_each(|(slot, byte)| *slot = byte);
            set.add(Target::Comm(name))?;
        }
        match &self.filters {
            // Only the former set knows the descendants whose parents have ended.
            Some(former) if wanted.pids == self.wanted.pids => {
                former.set.pids().into_iter().try_for_each(|pid| set.add(Target::Pid(pid)))?;
            }
            _ => {
                for pid in &wanted.pids {
                    match self.context.host.status_field(pid.0, "Tgid:") {
                        Some(process) => set.add(Target::Pid(process))?,
                        // It ran when it was listed, and has ended since.
                        None if self.wanted.pids.contains(pid) => {}
                        None => bail!("no process has the PID {}; correct targets.pids or --pid", pid.0),
                    }
                }
            }
        }
        // Older kernels refuse to attach a program to the same tracepoint twice.
        let adopt = || match self.filters.as_ref().and_then(|former| former.adoption.clone()) {
            Some(attached) => Ok(attached),
            None => self.context.bpf.adopt_children().map(Arc::new),
        };
        Ok(Filters {
            set,
            adoption: (!wanted.pids.is_empty()).then(adopt).transpose()?,
            cgroups: FxHashSet::default(),
            ended: Vec::new(),
            has_found_cgroups: false,
        })
    }
}

impl Filters {
    /// Says for how many there was no room.
    fn add_descendants(&self, host: &Host) -> u64 {
        let mut refused = 0;
        let (mut pids, mut children) = (self.set.pids(), FxHashMap::<u32, Vec<u32>>::default());
        for pid in host.pids().take_while(|_| !pids.is_empty()) {
            children.entry(host.status_field(pid, "PPid:").unwrap_or(0)).or_default().push(pid);
        }
        while let Some(pid) = pids.pop() {
            refused += u64::from(self.set.add(Target::Pid(pid)).is_err());
            pids.extend(children.remove(&pid).unwrap_or_default());
        }
        refused
    }

    /// Picks up cgroups and pods that have appeared, and forgets those that are gone. Says for how many
    /// there was no room.
    fn follow_cgroups(&mut self, context: &Context, wanted: &config::targets::Targets) -> u64 {
        let by_path = wanted.cgroups.iter().flat_map(|path| context.workloads.resolve(path));
        let mut now: FxHashSet<_> =
            by_path.map(|cgroup| Target::Cgroup { id: cgroup.id, v1: cgroup.v1 }).collect();
        if wanted.names_workloads() {
            let by_name = context.workloads.matching(wanted).into_iter();
            now.extend(by_name.map(|cgroup| Target::Workload { id: cgroup.id, v1: cgroup.v1 }));
        }
        self.cgroups.difference(&now).for_each(|&gone| self.set.remove(gone));
        let found = now.len();
        now.retain(|target| self.cgroups.contains(target) || self.set.add(*target).is_ok());
        self.has_found_cgroups |= found > 0;
        self.cgroups = now;
        (found - self.cgroups.len()) as u64
    }

    /// A child is listed a moment before /proc shows it, so it has to be missing twice.
    fn forget_ended(&mut self, host: &Host) {
        let is_missing = |pid: &u32| !fs::exists(host.proc(pid)).unwrap_or(true);
        self.ended.drain(..).filter(is_missing).for_each(|pid| self.set.remove(Target::Pid(pid)));
        self.ended = self.set.pids().into_iter().filter(is_missing).collect();
    }
}

fn names_cgroups(targets: &config::targets::Targets) -> bool {
    !targets.cgroups.is_empty() || targets.names_workloads()
}
