//! Whose a stack is.

use std::sync::Arc;

use pilotlight_bpf::stack_ring::{Context, Origin};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Loss, Settings, State};
use crate::{
    host::workloads::{Workload, Workloads},
    model::{Labels, text::printable},
};

/// About what a set of labels takes.
const SET_BYTES: usize = 900;
const MAX_CACHED_TASKS: usize = 4096;

#[derive(PartialEq, Eq, Hash)]
struct Task {
    context: Context,
    comm: [u8; 16],
    process_comm: [u8; 16],
    is_kernel: bool,
    pid: u32,
    cgroup: u64,
}

pub(super) struct Labeller {
    state: Arc<State>,
    workloads: Arc<Workloads>,
    node: String,
    with_pid: bool,
    most_sets: usize,
    tasks: FxHashMap<Task, (Arc<Workload>, Arc<Labels>)>,
    sets: FxHashSet<Arc<Labels>>,
}

impl Labeller {
    pub fn new(state: Arc<State>, workloads: Arc<Workloads>, settings: &Settings) -> Self {
        let (node, with_pid, most_sets) = (settings.node.clone(), settings.one_shot, settings.label_sets);
        Self {
            state,
            workloads,
            node,
            with_pid,
            most_sets,
            tasks: FxHashMap::default(),
            sets: FxHashSet::default(),
        }
    }

    /// The labels of the work at hand. Interrupt work gets none of the task that it interrupted.
    pub fn of(&mut self, origin: &Origin, is_kernel: bool) -> Arc<Labels> {
        let Origin { context, comm, process_comm, cgroup, .. } = *origin;
        let (task, workload) = match context {
            Context::Task => {
                let pid = if self.with_pid { origin.pid } else { 0 };
                (
                    Task { context, comm, process_comm, is_kernel, pid, cgroup },
                    self.workloads.of_cgroup(cgroup),
                )
            }
            _ => (
                Task { context, comm: [0; 16], process_comm: [0; 16], is_kernel: true, pid: 0, cgroup: 0 },
                Arc::default(),
            ),
        };
        // A pod's name can turn up after its first samples.
        if let Some((_, labels)) = self.tasks.get(&task).filter(|(known, _)| *known == workload) {
            return labels.clone();
        }
        let labels = self.share(self.describe(&task, &workload));
        if self.tasks.len() >= MAX_CACHED_TASKS {
            self.tasks.clear();
        }
        if labels.get("overflow").is_empty() {
            self.tasks.insert(task, (workload, labels.clone()));
        }
        labels
    }

    /// The shared copy of a set. Past the limit, a set keeps only the labels that have few values.
    pub fn share(&mut self, mut labels: Labels) -> Arc<Labels> {
        labels.set("node", &self.node);
        if !self.sets.contains(&labels) && self.sets.len() >= self.most_sets {
            self.state.lose(Loss::OverLabelSets, 1);
            let kept = labels
                .iter()
                .filter(|(name, _)| matches!(*name, "node" | "context" | "probe" | "reason" | "event"));
            labels =
                kept.chain([("comm", "other"), ("service_name", "other"), ("overflow", "true")]).collect();
        }
        self.sets.get(&labels).cloned().unwrap_or_else(|| {
            let labels = Arc::new(labels);
            self.sets.insert(labels.clone());
            labels
        })
    }

    /// Forgets the sets that no window has.
    pub fn sweep(&mut self) {
        self.tasks.clear();
        self.sets.retain(|labels| Arc::strong_count(labels) > 1);
    }

    pub fn bytes(&self) -> usize {
        self.sets.len() * SET_BYTES
    }

    fn describe(&self, task: &Task, workload: &Workload) -> Labels {
        let context = match task.context {
            Context::Task => "task",
            Context::Softirq => "softirq",
            Context::Irq => "irq",
        };
        let name = |comm: &[u8]| {
            Some(printable(comm)).filter(|name| !name.is_empty()).unwrap_or_else(|| "[unnamed]".into())
        };
        let service = match workload {
            Workload { namespace, container, .. } if !namespace.is_empty() && !container.is_empty() => {
                format!("{namespace}/{container}")
            }
            Workload { container, .. } if !container.is_empty() => container.clone(),
            Workload { unit, .. } if unit.ends_with(".service") => unit.trim_end_matches(".service").into(),
            _ if task.is_kernel => "kernel".into(),
            _ => name(&task.process_comm),
        };
        Labels::from([
            ("comm", if task.context == Context::Task { name(&task.comm) } else { context.into() }),
            ("context", context.into()),
            ("service_name", service),
            ("unit", workload.unit.clone()),
            ("namespace", workload.namespace.clone()),
            ("pod", workload.pod.clone()),
            ("container", workload.container.clone()),
            ("pid", if task.pid == 0 { String::new() } else { task.pid.to_string() }),
        ])
    }
}
