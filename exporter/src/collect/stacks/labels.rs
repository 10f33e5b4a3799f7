//! Whose a stack is.

use std::sync::{Arc, Weak};

use pilotlight_bpf::raw_sample::{Context, Origin};
use rustc_hash::FxHashMap;

use crate::{
    host::{napi_threads::is_napi_thread, workloads::Workloads},
    model::{Labels, Workload, text::printable},
    record::Recorder,
};

const MAX_CACHED_TASKS: usize = 4096;

#[derive(PartialEq, Eq, Hash)]
struct Task {
    context: Context,
    comm: [u8; 16],
    process_comm: [u8; 16],
    is_kernel: bool,
    pid: u32,
    tid: u32,
    cgroup: u64,
}

pub(super) struct Labeller {
    workloads: Arc<Workloads>,
    recorder: Arc<Recorder>,
    node: String,
    with_pid: bool,
    /// Weak, so that a set that no window has any more frees its room.
    tasks: FxHashMap<Task, (Arc<Workload>, Weak<Labels>)>,
}

impl Labeller {
    pub fn new(workloads: Arc<Workloads>, recorder: Arc<Recorder>) -> Self {
        Self { workloads, recorder, node: String::new(), with_pid: false, tasks: FxHashMap::default() }
    }

    pub fn configure(&mut self, node: &str, with_pid: bool) {
        if (node, with_pid) != (&self.node, self.with_pid) {
            (self.node, self.with_pid) = (node.to_owned(), with_pid);
            self.tasks.clear();
        }
    }

    /// The labels of the work at hand. Interrupt work gets none of the task that it interrupted.
    pub fn of(&mut self, origin: &Origin, is_kernel: bool, is_marked: bool) -> Arc<Labels> {
        let Origin { context, comm, process_comm, cgroup, .. } = *origin;
        let (task, workload) = match context {
            Context::Task => {
                let pid = if self.with_pid || is_marked { origin.pid } else { 0 };
                let tid = if is_marked { origin.tid } else { 0 };
                (
                    Task { context, comm, process_comm, is_kernel, pid, tid, cgroup },
                    self.workloads.of_cgroup(cgroup),
                )
            }
            _ => (
                Task {
                    context,
                    comm: [0; 16],
                    process_comm: [0; 16],
                    is_kernel: true,
                    pid: 0,
                    tid: 0,
                    cgroup: 0,
                },
                Arc::default(),
            ),
        };
        // A pod's name can turn up after its first samples.
        let known = self.tasks.get(&task).filter(|(known, _)| *known == workload);
        if let Some(labels) = known.and_then(|(_, labels)| labels.upgrade()) {
            return labels;
        }
        let labels = self.share(task.labels(&workload));
        if self.tasks.len() >= MAX_CACHED_TASKS {
            self.tasks.clear();
        }
        if labels.get("overflow").is_empty() {
            self.tasks.insert(task, (workload, Arc::downgrade(&labels)));
        }
        labels
    }

    /// The recorder's copy of a set, with the node's name.
    pub fn share(&self, labels: Labels) -> Arc<Labels> {
        self.recorder.share_labels(labels.with("node", &self.node))
    }
}

impl Task {
    fn labels(&self, workload: &Workload) -> Labels {
        let context = match self.context {
            // Such a thread does the work of the NET_RX softirq, and keeps its own name.
            Context::Task if self.is_kernel && is_napi_thread(&self.comm) => "softirq",
            Context::Task => "task",
            Context::Softirq => "softirq",
            Context::Irq => "irq",
        };
        let name = |comm: &[u8]| {
            Some(printable(comm)).filter(|name| !name.is_empty()).unwrap_or_else(|| "[unnamed]".into())
        };
        let labels =
            workload.labels(&if self.is_kernel { "kernel".into() } else { name(&self.process_comm) });
        let id = |id: u32| if id == 0 { String::new() } else { id.to_string() };
        labels
            .with("comm", if self.context == Context::Task { name(&self.comm) } else { context.into() })
            .with("context", context)
            .with("pid", id(self.pid))
            .with("tid", id(self.tid))
    }
}
