//! Puts together what every command that measures needs.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use pilotlight_bpf::{Shared, libbpf_rs};
use rustix::process::{getpriority_process, setpriority_process};

use crate::{
    collect::{
        Context, Prepared, Registration, Running, Settings, Status,
        breakpoints::Breakpoints,
        budget::Budget,
        offcpu::Waiters,
        probes::receiving::Receiving,
        stacks::{self, Stacks},
    },
    config::{Config, plan::Plan},
    files,
    host::{Host, privilege, workloads::Workloads},
    model::{Labels, Metrics},
    net,
    record::{self, Recorder, WindowTimer},
};

/// The collectors, and the shared maps, budget, stack pipeline and recorder that serve them.
pub struct Engine {
    pub context: Arc<Context>,
    collectors: Vec<Arc<Running>>,
    settings: Mutex<Arc<Settings>>,
    timer: Mutex<Option<WindowTimer>>,
    map_bytes: AtomicUsize,
    /// Whether the log has said that these settings' `limits.memory` is too small.
    has_warned: AtomicBool,
}

/// Settings for which every part has prepared. Dropping it changes nothing.
pub struct Change {
    settings: Arc<Settings>,
    stacks: stacks::Change,
    collectors: Vec<Prepared>,
}

/// A config with what follows from it.
pub fn settings(config: Config, one_shot: bool) -> Arc<Settings> {
    let given = config.node.clone().or_else(|| env::var("NODE_NAME").ok()).filter(|name| !name.is_empty());
    let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    Arc::new(Settings { plan: Plan::of(&config), node: given.unwrap_or_else(host_name), config, one_shot })
}

impl Engine {
    /// Starts the collectors' threads and prepares them. They attach when the change is committed.
    pub fn prepare_start(settings: &Arc<Settings>, collectors: &[Registration]) -> Result<(Self, Change)> {
        let host = Host::own();
        privilege::require_tracing(&host)?;
        privilege::too_old(&host).inspect(|problem| tracing::warn!("{problem}"));
        // Each probe and each CPU takes descriptors.
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        take_priority();
        files::isolate(host.proc("self/exe"))?;
        let workloads = Arc::new(Workloads::discover(&host));
        let bpf = Arc::new(Shared::load(workloads.controller()).map_err(explain_refusal)?);
        let recorder = Recorder::new(recording(settings, 0), host.clock.clone());
        let parts = stacks::Parts {
            host: host.clone(),
            workloads: workloads.clone(),
            recorder: recorder.clone(),
            fetch: net::download,
        };
        let (stacks, budget) =
            (Stacks::start(&bpf, parts, settings)?, Budget::start(&settings.config.limits, &host)?);
        let context = Arc::new(Context {
            host,
            bpf,
            workloads,
            stacks,
            budget,
            recorder: recorder.clone(),
            breakpoints: Breakpoints::default(),
            receiving: Receiving::default(),
            waiters: Waiters::default(),
        });
        let engine = Self {
            collectors: collectors
                .iter()
                .map(|collector| (collector.start)(&context))
                .collect::<Result<_>>()?,
            settings: Mutex::new(settings.clone()),
            timer: Mutex::new(Some(WindowTimer::start(recorder)?)),
            map_bytes: AtomicUsize::new(0),
            has_warned: AtomicBool::new(false),
            context,
        };
        let change = engine.prepare(settings)?;
        Ok((engine, change))
    }

    /// Starts and attaches the collectors.
    pub fn start(settings: &Arc<Settings>, collectors: &[Registration]) -> Result<Self> {
        let (engine, change) = Self::prepare_start(settings, collectors)?;
        engine.commit(change);
        Ok(engine)
    }

    /// Does all that can fail of applying new settings.
    pub fn prepare(&self, settings: &Arc<Settings>) -> Result<Change> {
        let collectors = self.collectors.iter().map(|collector| collector.prepare(settings));
        Ok(Change {
            settings: settings.clone(),
            stacks: self.context.stacks.prepare(settings).map_err(explain_refusal)?,
            collectors: collectors.collect::<Result<_>>().map_err(explain_refusal)?,
        })
    }

    /// Applies a change. The collectors take turns, since each may read the kernel's BTF into memory.
    pub fn commit(&self, Change { settings, stacks, collectors }: Change) {
        self.context.budget.set_limits(&settings.config.limits);
        self.context.stacks.commit(stacks);
        *self.settings.lock() = settings;
        self.has_warned.store(false, Relaxed);
        collectors.into_iter().for_each(Prepared::commit);
        self.divide_memory();
    }

    /// The settings in force.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.lock().clone()
    }

    /// Weighs the code and the BPF maps, shares out the rest of the limit, and returns what is free to the kernel.
    pub fn divide_memory(&self) {
        let (settings, map_bytes) = (self.settings(), pilotlight_bpf::all_map_bytes() as usize);
        self.map_bytes.store(map_bytes, Relaxed);
        let taken = map_bytes + self.context.host.own_mapped_bytes();
        self.context.stacks.set_shares(settings.plan.shares(taken));
        self.context.recorder.configure(recording(&settings, taken));
        pilotlight_bpf::allocator::release();
    }

    /// What the limit will really be, if `limits.memory` is too small to keep.
    pub fn shortfall(&self) -> Option<String> {
        let taken = self.map_bytes.load(Relaxed) + self.context.host.own_mapped_bytes();
        let settings = self.settings();
        let (asked, limit) = (settings.config.limits.memory, settings.plan.limit(taken));
        (limit as u64 > asked.0).then(|| {
            let (limit, taken) = (limit.div_ceil(1 << 20), taken.div_ceil(1 << 20));
            format!(
                "limits.memory of {asked} is too small to keep, and will really be {limit}MiB: the code and this \
                 config's BPF maps alone take {taken}MiB"
            )
        })
    }

    /// Logs the shortfall, once for each config.
    pub fn warn_of_shortfall(&self) {
        if let Some(shortfall) = self.shortfall().filter(|_| !self.has_warned.swap(true, Relaxed)) {
            tracing::warn!("{shortfall}");
        }
    }

    /// The metrics of every part.
    pub fn metrics(&self) -> Metrics {
        let (context, mut out) = (&self.context, Metrics::default());
        Running::metrics(&self.collectors, &mut out);
        context.stacks.metrics(&mut out);
        context.budget.metrics(&mut out);
        context.recorder.metrics(&mut out);
        let (help, bytes) = ("The kernel's memory for pilotlight's BPF maps.", self.map_bytes.load(Relaxed));
        out.gauge("pilotlight_bpf_map_bytes", help, Labels::new(), bytes as f64);
        let limit = self.settings().config.limits.memory.0;
        out.gauge("pilotlight_memory_limit_bytes", "limits.memory.", Labels::new(), limit as f64);
        out
    }

    /// The collectors' keys of `/status`.
    pub fn status(&self) -> Status {
        let mut status = Status::new();
        Running::status(&self.collectors, &mut status);
        status
    }

    /// The bytes that are left under the limit now.
    pub fn spare_memory(&self) -> usize {
        let (map_bytes, host) = (self.map_bytes.load(Relaxed), &self.context.host);
        let limit = self.settings().plan.limit(map_bytes + host.own_mapped_bytes());
        limit.saturating_sub(map_bytes + host.own_resident_bytes())
    }

    /// Stops recording, and returns once the open window is in the history.
    pub fn finish(&self) {
        let timer = self.timer.lock().take();
        drop(timer);
        Running::stop(&self.collectors);
        if let Some(until) = self.context.stacks.stop() {
            self.context.recorder.finish(until);
        }
    }
}

/// An overloaded node is when the data matters. All threads get the priority, since they share locks; they
/// inherit it from this one. A nice value that somebody chose stays, as does any without `CAP_SYS_NICE`.
fn take_priority() {
    if getpriority_process(None) == Ok(0) {
        let _ = setpriority_process(None, -20);
    }
}

fn recording(settings: &Settings, taken: usize) -> record::Settings {
    let (config, shares) = (&settings.config, settings.plan.shares(taken));
    record::Settings {
        window: config.window.0,
        history: config.history.0,
        bytes: shares.history + shares.symbols,
        label_sets: settings.plan.label_sets,
    }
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
