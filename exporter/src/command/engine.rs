//! Starts what every command that measures needs.

use std::{env, sync::Arc, thread, time::Duration};

use anyhow::{Context as _, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use pilotlight_bpf::{Shared, libbpf_rs, mapped::PAGE, shared};

use crate::{
    collect::{
        Context,
        budget::Budget,
        stacks::{self, Stacks},
    },
    config::Config,
    host::{
        filter::{self, Filters},
        privilege,
        workloads::Workloads,
    },
    record::History,
};

/// How soon a new pod or cgroup becomes a target.
const CGROUP_REFRESH: Duration = Duration::from_millis(200);
/// How soon a process that has ended frees its place in the filter.
const PID_REFRESH: Duration = Duration::from_secs(2);

/// The shared maps, the filters, the budget, the stack pipeline and the history.
pub struct Engine {
    pub context: Arc<Context>,
    pub filters: Arc<Mutex<Filters>>,
    /// The value of the `node` label.
    pub node: String,
}

impl Engine {
    pub fn start(config: &Config, one_shot: bool) -> Result<Self> {
        privilege::require_tracing()?;
        // Each probe and each CPU takes descriptors.
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        let workloads = Workloads::discover(&config.targets.runtimes);
        let stack_bytes = (config.cpu.stack_bytes.0 as u32).next_multiple_of(PAGE as u32);
        let bpf = Shared::load(&shared::Settings {
            filters: filter::kinds(&config.targets),
            cgroup_controller: workloads.controller(),
            stack_bytes,
            ring_bytes: if one_shot { 4 << 20 } else { (8 * stack_bytes).max(512 << 10).next_power_of_two() },
        });
        let bpf = Arc::new(bpf.map_err(explain_refusal)?);
        let filters = Arc::new(Mutex::new(Filters::apply(bpf.clone(), workloads.clone(), &config.targets)?));
        keep_fresh(&filters)?;

        let node = node_name(config);
        let history = History::new(config.history.0);
        let settings = stacks::Settings::new(config, node.clone(), one_shot);
        let stacks =
            Stacks::start(&bpf, workloads.clone(), history.clone(), settings).map_err(explain_refusal)?;
        let context = Context { bpf, workloads, stacks, budget: Budget::start(&config.limits), history };
        Ok(Self { context: Arc::new(context), filters, node })
    }
}

fn keep_fresh(filters: &Arc<Mutex<Filters>>) -> Result<()> {
    if !filters.lock().can_change() {
        return Ok(());
    }
    let interval = if filters.lock().names_cgroups() { CGROUP_REFRESH } else { PID_REFRESH };
    let filters = Arc::downgrade(filters);
    let refresh = move || {
        loop {
            thread::sleep(interval);
            let Some(filters) = filters.upgrade() else { return };
            filters.lock().refresh();
        }
    };
    thread::Builder::new().name("targets".into()).spawn(refresh).map(drop).context("cannot start a thread")
}

fn explain_refusal(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<libbpf_rs::Error>().map(libbpf_rs::Error::kind) {
        Some(libbpf_rs::ErrorKind::PermissionDenied) => error.context(
            "the kernel refused BPF; it needs CAP_BPF and CAP_PERFMON outside any user namespace, and a seccomp \
             profile that allows bpf (--log-level debug shows the kernel's words)",
        ),
        _ => error,
    }
}

fn node_name(config: &Config) -> String {
    let given = config.node.clone().or_else(|| env::var("NODE_NAME").ok()).filter(|name| !name.is_empty());
    given.unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned())
}
