//! Loads a probe's programs, and attaches them by the best method that the kernel accepts.

use std::{cell::OnceCell, fs::File, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use pilotlight_bpf::probe::{Argument, Attachment, Options, Slow, Split, Timer, UserSite};

use super::{
    arguments::{self, Format},
    binaries::Placer,
    condition::{Condition, Down, explain},
    hook::Timed,
    kernel::{self, KernelFunctions, Symbol},
    slots::Labeller,
    slow::SlowCalls,
};
use crate::{
    collect::{Context, budget::Budgeted},
    config::probes::{Key, Probe as Entry},
};

const KRETPROBE_WARNING: &str =
    "a kretprobe tracks only max(10, 2 x CPUs) calls at once, and more are counted as lost";

/// A probe's programs, if they are loaded, and what it takes to load them.
pub struct Programs {
    running: OnceCell<Budgeted<Timed>>,
    pub context: Arc<Context>,
    pub entry: Entry,
    pub max_series: Option<u32>,
    pub slow: Option<SlowCalls>,
}

impl Programs {
    /// Loads nothing yet.
    pub fn new(context: &Arc<Context>, entry: Entry) -> Self {
        let slow = entry.slow.map(|_| SlowCalls::register(&context.stacks, entry.name()));
        Self { running: OnceCell::new(), context: context.clone(), entry, max_series: None, slow }
    }

    pub fn running(&self) -> Option<&Budgeted<Timed>> {
        self.running.get()
    }

    /// Hands over the programs. Dropping them detaches.
    pub fn take(&mut self) -> Option<Budgeted<Timed>> {
        self.running.take()
    }

    /// Tries each attach method on a kernel function, until one works.
    pub fn attach_best(&self, functions: &KernelFunctions, symbols: &[Symbol]) -> Result<Condition, Down> {
        let arguments = self.arguments(symbols).map_err(|error| Down::failed(format!("{error:#}")))?;
        let mut refusals = Vec::new();
        for method in kernel::attach_methods(&self.entry) {
            let attachment = functions.attachment(method, &self.entry, symbols);
            let start = |attachment| self.start(attachment, &arguments).map_err(|error| explain(&error));
            match attachment.and_then(start) {
                Ok(running) => {
                    let mechanism = running.with(|timed, _| timed.mechanism());
                    let can_miss = mechanism == "kprobe" && self.entry.softirq().is_none();
                    let warnings = can_miss.then(|| KRETPROBE_WARNING.to_owned()).into_iter().collect();
                    let symbols = Ok(symbols.iter().map(Symbol::qualified).collect());
                    return Ok(Condition { symbols, mechanism, refusals, warnings });
                }
                Err(cause) => refusals.push(format!("{}: {cause}", method.name())),
            }
        }
        Err(Down::failed(format!("cannot attach ({})", refusals.join("; "))))
    }

    fn arguments(&self, symbols: &[Symbol]) -> Result<Vec<(Argument, Format)>> {
        let paths = self.entry.by.iter().filter_map(|key| match key {
            Key::Argument(path) => Some(path.as_slice()),
            _ => None,
        });
        let paths: Vec<_> = paths.collect();
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let only = &symbols[0];
        ensure!(symbols.len() == 1, "several functions have this name, so its arguments are not known");
        ensure!(!only.name.contains('.'), "the compiler may have changed the arguments of {}", only.name);
        arguments::resolve(&only.name, only.module.as_deref(), &paths)
    }

    fn start(&self, attachment: Attachment, arguments: &[(Argument, Format)]) -> Result<&Budgeted<Timed>> {
        let Self { entry, context, .. } = self;
        let (arguments, formats) = arguments.iter().cloned().unzip();
        let split = (!entry.by.is_empty()).then(|| Split {
            cpu: entry.by.contains(&Key::Cpu),
            comm: entry.by.contains(&Key::Comm),
            cgroup: entry.by.contains(&Key::Pod),
            arguments,
            max_series: self.max_series.unwrap_or(1),
        });
        let slow = entry.slow.zip(self.slow.as_ref());
        let slow = slow.map(|(threshold, calls)| Slow { threshold: threshold.0, source: calls.source.id() });
        let options = Options { attachment, softirq: entry.softirq(), sample: entry.sample.0, slow, split };
        let labeller = Labeller { keys: entry.by.clone(), formats, workloads: context.workloads.clone() };
        let timed = Timed::new(Timer::load(&context.bpf, options)?, labeller, context.host.clock.clone());
        let running = context.budget.add("probes", entry.name(), timed)?;
        Ok(self.running.get_or_init(|| running))
    }
}

impl Placer for Programs {
    fn add(&self, id: u64, file: File, sites: Vec<UserSite>) -> Result<()> {
        let running = self.running().map_or_else(|| self.start(Attachment::Uprobe, &[]), Ok);
        let added =
            running.and_then(|running| running.with(|timed, _| timed.timer.add_file(id, file, sites)));
        added.map_err(|error| anyhow!(explain(&error)))
    }

    fn remove(&self, id: u64) {
        if let Some(running) = self.running() {
            running.with(|timed, _| timed.timer.remove_file(id));
        }
    }
}
