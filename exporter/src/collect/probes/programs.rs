//! Loads a probe's programs, and attaches them by the best method that the kernel accepts.

use std::{
    cell::{Cell, OnceCell},
    os::fd::OwnedFd,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use pilotlight_bpf::probe::{Attachment, Options, Point, Reading, Scope, Slow, Span, Split, Timer};

use super::{
    condition::{Condition, Down, explain},
    format::Value,
    hook::Timed,
    in_kernel::InKernel,
    kernel::{self, KernelFunctions},
    patching::{self, Job},
    receiving::Offer,
    sites::Plan,
    slots::Labeller,
    slow::SlowCalls,
    user_values,
};
use crate::{
    collect::{Context, budget::Budgeted},
    config::probes::{self, Key, Mechanism, Probe as Entry},
};

const KRETPROBE_WARNING: &str =
    "a kretprobe tracks only max(10, 2 x CPUs) calls at once, and more are counted as lost";

const HELD_UP: &str = "the kernel changes its code only once every task has slept or left it, and one has not; the \
                       probe attaches when it has";

/// How far attaching to a kernel function has come.
#[derive(Default)]
struct Attempt {
    /// One for each method that has failed.
    refusals: Vec<String>,
    /// The next method's, once its programs are loaded.
    job: Option<Job<Result<Budgeted<Timed>>>>,
}

/// A probe's programs, if they are loaded, and what it takes to load them.
pub struct Programs {
    running: OnceCell<Arc<Budgeted<Timed>>>,
    /// If they are on the tracepoints of NET_RX.
    offer: Option<Offer>,
    /// One that the kernel holds up.
    attempt: Option<Attempt>,
    patches_kernel: bool,
    files_added: Cell<u64>,
    pub context: Arc<Context>,
    pub entry: Entry,
    pub max_series: Option<u32>,
    pub slow: Option<SlowCalls>,
}

impl Programs {
    /// Loads nothing yet.
    pub fn new(context: &Arc<Context>, entry: Entry) -> Self {
        let slow = entry.slow.map(|_| SlowCalls::register(&context.stacks, &entry.name()));
        Self {
            running: OnceCell::new(),
            offer: None,
            attempt: None,
            patches_kernel: false,
            files_added: Cell::new(0),
            context: context.clone(),
            entry,
            max_series: None,
            slow,
        }
    }

    pub fn running(&self) -> Option<&Budgeted<Timed>> {
        self.running.get().map(Arc::as_ref)
    }

    /// Whether detaching can take any time.
    pub fn patches_kernel(&self) -> bool {
        self.patches_kernel
    }

    /// Whether [`Self::attach_best`] has to be called again to finish.
    pub fn is_held_up(&self) -> bool {
        self.attempt.is_some()
    }

    /// Detaches and unloads; if the kernel holds that up, later.
    pub fn unload(&mut self) {
        self.offer = None;
        let loaded = (self.running.take(), self.attempt.take().and_then(|attempt| attempt.job));
        if std::mem::take(&mut self.patches_kernel) && (loaded.0.is_some() || loaded.1.is_some()) {
            Job::submit(move || drop(loaded)).wait();
        }
    }

    /// Tries each attach method on a kernel function, until one works.
    pub fn attach_best(&mut self, functions: &KernelFunctions, found: &InKernel) -> Result<Condition, Down> {
        let values = found.values(&self.entry).map_err(|error| Down::failed(format!("{error:#}")))?;
        let Attempt { mut refusals, mut job } = self.attempt.take().unwrap_or_default();
        for method in kernel::attach_methods(&self.entry).into_iter().skip(refusals.len()) {
            self.patches_kernel = method != Mechanism::Tracepoint;
            let load = || {
                let attachment = found.attachment(method, &self.entry, functions)?;
                self.load(attachment, values.clone()).map_err(|error| explain(&error))
            };
            let mut attached = None;
            if job.is_none() && !(self.patches_kernel && patching::is_overdue()) {
                match load() {
                    Ok(attach) if self.patches_kernel => job = Some(Job::submit(attach)),
                    loaded => {
                        attached = Some(loaded.and_then(|attach| attach().map_err(|error| explain(&error))))
                    }
                }
            }
            match attached.or_else(|| Some(job.as_ref()?.wait()?.map_err(|error| explain(&error)))) {
                Some(Ok(running)) => return Ok(self.adopt(running, method.name(), found.names(), refusals)),
                Some(Err(cause)) => refusals.push(format!("{}: {cause}", method.name())),
                None => {
                    self.attempt = Some(Attempt { refusals, job });
                    return Err(Down::waiting(HELD_UP.into()));
                }
            }
            job = None;
        }
        Err(Down::failed(format!("cannot attach ({})", refusals.join("; "))))
    }

    /// Probes one more file, and returns the id that it is known by from now on.
    pub fn add_file(&self, file: OwnedFd, plan: &Plan, scope: Scope) -> Result<u64> {
        let id = self.files_added.replace(self.files_added.get() + 1);
        let start = || {
            let running = self.load_for_files()?;
            anyhow::Ok(self.running.get_or_init(|| running.into()).as_ref())
        };
        let (running, sites) =
            (self.running().map_or_else(start, Ok), (plan.sites.clone(), plan.readings.clone()));
        let added =
            running.and_then(|running| running.with(|timed, _| timed.timer.add_file(id, file, sites, scope)));
        added.map(|()| id).map_err(|error| anyhow!(explain(&error)))
    }

    /// Lends the programs, if they are loaded.
    pub fn with_timer<T>(&self, work: impl FnOnce(&mut Timer) -> T) -> Option<T> {
        Some(self.running()?.with(|timed, _| work(&mut timed.timer)))
    }

    /// Moves a file's uprobes to other processes.
    pub fn set_scope(&self, id: u64, scope: Scope) -> Result<()> {
        let Some(running) = self.running() else { return Ok(()) };
        let strands_calls = running.with(|timed, _| timed.timer.set_scope(id, scope)).detach();
        running
            .with(|timed, _| timed.timer.fill_scope(id, strands_calls))
            .map_err(|error| anyhow!(explain(&error)))
    }

    /// Takes the uprobes out of a file.
    pub fn remove_file(&self, id: u64) {
        self.with_timer(|timer| timer.remove_file(id));
    }

    fn adopt(
        &mut self,
        running: Budgeted<Timed>,
        mechanism: &'static str,
        symbols: Vec<String>,
        refusals: Vec<String>,
    ) -> Condition {
        let running = Arc::new(running);
        let can_carry =
            !self.patches_kernel && running.with(|timed, _| timed.timer.options().can_time_receiving());
        self.offer = can_carry.then(|| Offer::new(&self.context, running.clone()));
        self.running = running.into();
        let can_miss = mechanism == "kprobe" && self.entry.softirq().is_none() && self.entry.span().is_none();
        let warnings = can_miss.then(|| KRETPROBE_WARNING.to_owned()).into_iter().collect();
        Condition { symbols: Ok(symbols), mechanism, refusals, warnings }
    }

    /// Starts the programs of a probe that lies wholly in files.
    fn load_for_files(&self) -> Result<Budgeted<Timed>> {
        let entry = &self.entry;
        let is_usdt = entry.usdt.is_some() || matches!(entry.from, Some(probes::Point::Usdt(_)));
        let span = Span { from: Point::User, to: Point::User, is_joined_by_key: !entry.key.is_empty() };
        let attachment = if entry.function.is_empty() { Attachment::Span(span) } else { Attachment::Uprobe };
        self.load(
            attachment,
            (Vec::new(), entry.operands().map(|operand| user_values::value(operand, is_usdt)).collect()),
        )?()
    }

    /// Loads the programs, and returns what attaches them.
    fn load(
        &self,
        attachment: Attachment,
        (readings, values): (Vec<Reading>, Vec<Value>),
    ) -> Result<impl FnOnce() -> Result<Budgeted<Timed>> + use<>> {
        let Self { entry, context, .. } = self;
        let split = (!entry.by.is_empty()).then(|| Split {
            cpu: entry.by.contains(&Key::Cpu),
            comm: entry.by.contains(&Key::Comm),
            cgroup: entry.by.contains(&Key::Pod),
            arguments: !values.is_empty(),
            result: values.iter().position(|value| value.label == "retval"),
            max_series: self.max_series.unwrap_or(1),
        });
        let slow = entry.slow.zip(self.slow.as_ref());
        let slow = slow.map(|(threshold, calls)| Slow { threshold: threshold.0, source: calls.source.id() });
        let options =
            Options { attachment, softirq: entry.softirq(), sample: entry.sample.0, slow, split, readings };
        let labeller = Labeller { keys: entry.by.clone(), values, workloads: context.workloads.clone() };
        let timed = Timed::new(Timer::load(&context.bpf, options)?, labeller, context.host.clock.clone());
        let (budget, name) = (context.budget.clone(), entry.name());
        Ok(move || budget.add("probes", &name, timed))
    }
}
