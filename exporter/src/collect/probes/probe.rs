//! The life of one probe: following its module or binary, and reading it.

use std::{sync::Arc, thread, time::Duration};

use serde_json::json;

use super::{
    binaries::Binaries,
    condition::{Condition, Down},
    in_kernel::InKernel,
    kernel::KernelFunctions,
    patching,
    programs::Programs,
    roots::Roots,
    totals::Totals,
};
use crate::{
    collect::Context,
    config::probes::Probe as Entry,
    host::Host,
    model::{Labels, Metrics, WindowPart},
};

/// Whoever opens a probed binary for writing waits this long, and so does a module that has been loaded.
pub(super) const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
/// Between reads, new series must be named while their pods exist, and abandoned calls given up.
const REFRESH_INTERVAL: Duration = Duration::from_secs(3);

/// How long a probe that stops waits to be read while the budget is detaching it from the kernel.
const LAST_READ: Duration = Duration::from_secs(2);

/// What is slow to find out about the machine, kept for one batch of probes.
pub(super) struct Lookups {
    kernel: KernelFunctions,
    roots: Roots,
    /// The memory for finding a function in one file.
    room: usize,
}

impl Lookups {
    pub fn new(host: &Host, room: usize) -> Self {
        Self { kernel: KernelFunctions::new(host), roots: Roots::new(host), room }
    }
}

/// One probe. Its counts go on while its programs come and go.
pub struct Probe {
    programs: Programs,
    origin: Origin,
    condition: Condition,
    totals: Totals,
    standing: Standing,
    refreshed: u64,
}

/// Where its function or its points come from. A span may have both parts.
struct Origin {
    kernel: Option<KernelPart>,
    binaries: Option<Binaries>,
}

struct KernelPart {
    /// The modules that are probed, each with its identity.
    modules: Vec<(String, Option<u64>)>,
    condition: Condition,
}

impl Origin {
    fn of(entry: &Entry) -> Self {
        let kernel = KernelPart { modules: Vec::new(), condition: Condition::down(Down::OverMemory) };
        Self {
            kernel: entry.is_in_kernel().then_some(kernel),
            binaries: entry.binary.as_deref().map(Binaries::new),
        }
    }

    /// The files, once the part in the kernel is up, which loads the programs.
    fn binaries(&mut self) -> Option<&mut Binaries> {
        self.binaries
            .as_mut()
            .filter(|_| self.kernel.as_ref().is_none_or(|kernel| kernel.condition.symbols.is_ok()))
    }
}

/// How the budget treated the probe at the last refresh.
#[derive(Default)]
struct Standing {
    coverage: f64,
    cost: f64,
    failure: Option<String>,
}

impl Probe {
    /// A probe that is down until it is given series and followed.
    pub(super) fn new(context: &Arc<Context>, entry: Entry) -> Self {
        Self {
            origin: Origin::of(&entry),
            condition: Condition::down(Down::OverMemory),
            totals: Totals::default(),
            standing: Standing::default(),
            refreshed: context.host.clock.now(),
            programs: Programs::new(context, entry),
        }
    }

    /// Its entry in the config.
    pub fn entry(&self) -> &Entry {
        &self.programs.entry
    }

    /// The series that it may have beside the first; `None` if there is no memory for it.
    pub(super) fn max_series(&self) -> Option<u32> {
        self.programs.max_series
    }

    /// The counts at the last refresh.
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    /// What it was doing at the last refresh.
    pub fn condition(&self) -> Condition {
        let failed = |failure| Condition::down(Down::failed(failure));
        self.standing.failure.as_ref().map_or_else(|| self.condition.clone(), failed)
    }

    /// Changes its share of the limits. It is to be followed afterwards.
    pub(super) fn set_max_series(&mut self, max_series: Option<u32>) {
        if std::mem::replace(&mut self.programs.max_series, max_series) == max_series {
            return;
        }
        let Some(max_series) = max_series else { return self.stop() };
        self.totals.set_max_series(max_series);
        if self.programs.patches_kernel() {
            return self.stop();
        }
        let (Some(running), shared) = (self.programs.running(), &self.programs.context.bpf) else { return };
        let resized = running.with(|timed, scale| timed.resize(shared, max_series, scale, &mut self.totals));
        if let Err(error) = resized {
            let name = self.entry().name();
            tracing::warn!(
                "probe {name}: cannot change its number of series, so it is started anew: {error:#}"
            );
            self.stop();
        }
    }

    /// Keeps up with the function's module or binary. `retry` tries a kernel function that is
    /// down again. Returns whether the probe went up or down, or its cause changed.
    pub(super) fn follow(&mut self, lookups: &Lookups, retry: bool) -> bool {
        if self.programs.max_series.is_some() {
            self.follow_kernel(&lookups.kernel, retry);
            if let Some(binaries) = self.origin.binaries() {
                binaries.follow(&lookups.roots, &self.programs, lookups.room);
            }
        }
        self.guard()
    }

    fn follow_kernel(&mut self, functions: &KernelFunctions, retry: bool) {
        let (Some(kernel), host) = (&self.origin.kernel, self.programs.context.host.clone()) else { return };
        let is_stale =
            kernel.modules.iter().any(|(module, identity)| host.module_identity(module) != *identity);
        match self.programs.is_held_up() {
            _ if is_stale => self.stop(),
            true if patching::is_overdue() => return,
            true => {}
            false if retry && self.programs.running().is_none() => self.stop(),
            false => return,
        }
        let found = InKernel::find(self.entry(), functions);
        let modules = found
            .iter()
            .flat_map(InKernel::modules)
            .map(|module| (module.clone(), host.module_identity(&module)))
            .collect();
        let attached = found.and_then(|found| self.programs.attach_best(functions, &found));
        self.origin.kernel =
            Some(KernelPart { modules, condition: attached.unwrap_or_else(Condition::down) });
    }

    /// Follows it for as long as the kernel holds up its attaching.
    pub(super) fn await_attachment(&mut self, lookups: &Lookups) {
        if self.programs.is_held_up() {
            tracing::warn!(
                "probe {}: waiting for every task to sleep or leave the kernel",
                self.entry().name()
            );
        }
        while self.programs.is_held_up() {
            thread::sleep(FOLLOW_INTERVAL / 10);
            self.follow(lookups, false);
        }
    }

    /// Keeps its breakpoints where they are wanted and harmless. Returns whether its condition changed.
    pub(super) fn guard(&mut self) -> bool {
        let in_files = Condition {
            symbols: Ok(Vec::new()),
            mechanism: "uprobe",
            refusals: Vec::new(),
            warnings: Vec::new(),
        };
        let mut condition = self.origin.kernel.as_ref().map_or(in_files, |kernel| kernel.condition.clone());
        if self.programs.max_series.is_none() {
            condition = Condition::down(Down::OverMemory);
        } else if let (Some(binaries), Ok(symbols)) = (self.origin.binaries(), &mut condition.symbols) {
            binaries.guard(&self.programs);
            condition.warnings.extend(binaries.warnings());
            condition = binaries
                .outcome()
                .map(|own| symbols.extend(own))
                .map_or_else(Condition::down, |()| condition);
        }
        std::mem::replace(&mut self.condition, condition) != self.condition
    }

    /// Why calls may have been missed, up to this moment.
    pub fn last_warnings(&mut self) -> Vec<String> {
        self.guard();
        self.condition().warnings
    }

    /// Whether it needs [`Self::guard`].
    pub(super) fn has_breakpoints(&self) -> bool {
        self.origin.binaries.as_ref().is_some_and(Binaries::is_placed)
    }

    /// Whether it is down, and a module that is loaded could change that.
    pub(super) fn awaits_module(&self) -> bool {
        let is_down = self.origin.kernel.as_ref().is_some_and(|kernel| kernel.condition.symbols.is_err());
        is_down && self.entry().softirq().is_none() && self.max_series().is_some()
    }

    /// How often it needs [`Self::follow`] and [`Self::refresh_if_due`].
    pub(super) fn tick_interval(&self) -> Option<Duration> {
        let has_files = self.origin.binaries.is_some() && self.max_series().is_some();
        let has_modules = self.origin.kernel.as_ref().is_some_and(|kernel| !kernel.modules.is_empty());
        let can_come_and_go = has_files || has_modules || self.awaits_module() || self.programs.is_held_up();
        if can_come_and_go { Some(FOLLOW_INTERVAL) } else { self.needs_tidying().then_some(REFRESH_INTERVAL) }
    }

    /// Refreshes a probe that needs it and that nothing else has read lately.
    pub(super) fn refresh_if_due(&mut self) {
        let waited = Duration::from_nanos(self.programs.context.host.clock.now() - self.refreshed);
        if self.needs_tidying() && waited > REFRESH_INTERVAL - FOLLOW_INTERVAL / 2 {
            self.refresh();
        }
    }

    /// Takes in the kernel's counts. They stay as they were while the budget is slow to detach the probe.
    pub(super) fn refresh(&mut self) {
        self.refreshed = self.programs.context.host.clock.now();
        if let Some(running) = self.programs.running() {
            running.try_with(|timed, scale| {
                timed.read(scale, self.programs.slow.as_ref(), &mut self.totals, false)
            });
            self.totals.is_estimate |= running.was_limited();
            self.standing =
                Standing { coverage: running.coverage(), cost: running.cost(), failure: running.failure() };
        }
        self.totals.expire(self.refreshed);
    }

    /// Detaches, and keeps the counts.
    pub fn stop(&mut self) {
        if let Some(running) = self.programs.running() {
            let (slow, patience) = (
                self.programs.slow.as_ref(),
                if self.programs.patches_kernel() { LAST_READ } else { Duration::MAX },
            );
            running.try_with_for(patience, |timed, scale| timed.read(scale, slow, &mut self.totals, true));
            self.totals.is_estimate |= running.was_limited();
            self.totals.carry_over();
        }
        self.programs.unload();
        // A binary's lease may go only now that its uprobes have.
        (self.origin, self.standing) = (Origin::of(self.entry()), Standing::default());
    }

    pub(super) fn metrics(&self, out: &mut Metrics) {
        let (name, condition) = (self.entry().name(), self.condition());
        let labels = Labels::from([("probe", &*name), ("mechanism", condition.mechanism)]);
        let up = f64::from(condition.symbols.is_ok());
        out.gauge("pilotlight_probe_up", "Whether the probe is attached.", labels, up);
        self.totals.metrics(&name, self.entry().binary.is_some(), out);
    }

    pub(super) fn close_window(&mut self, part: &mut WindowPart) {
        self.totals.close_window(&self.programs.entry.name(), part);
    }

    /// Its entry in `/status`.
    pub(super) fn status(&self) -> serde_json::Value {
        let (entry, condition) = (self.entry(), self.condition());
        let standing = Some(&self.standing).filter(|_| condition.symbols.is_ok());
        json!({
            "name": entry.name(),
            "function": entry.subject(),
            "module": entry.module,
            "binary": entry.binary.as_ref().map(|path| path.to_string_lossy()),
            "symbol": condition.symbols.as_ref().ok().map(|symbols| symbols.join(", ")),
            "mechanism": condition.mechanism,
            "up": condition.symbols.is_ok(),
            "error": condition.symbols.as_ref().err().map(Down::to_string),
            "refused": condition.refusals,
            "warnings": condition.warnings.iter().cloned().chain(self.totals.partial_warning()).collect::<Vec<_>>(),
            "partial": self.totals.partial,
            "partial_share": self.totals.partial_share(),
            "coverage": standing.map_or(0.0, |standing| standing.coverage),
            "cost": standing.map_or(0.0, |standing| standing.cost),
            "calls": self.totals.calls,
            "in_progress": self.totals.in_progress,
            "lost": self.totals.lost,
            "max_series": self.max_series().filter(|series| *series > 0),
        })
    }

    /// A softirq's handler has no calls in the shared table.
    fn needs_tidying(&self) -> bool {
        self.programs.running().is_some() && (!self.entry().by.is_empty() || self.entry().softirq().is_none())
    }
}
