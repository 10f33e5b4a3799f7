//! Holds the cost of the hooks under `limits.cpu` and `limits.cpu_per_core`.

mod cost;
mod histogram;
mod policy;
mod watched;

use std::{
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::unistd::{SysconfVar, sysconf};
use parking_lot::Mutex;

pub use self::{cost::Trap, histogram::HistogramTally};
use self::{policy::Allowance, watched::Watched};
use crate::{
    config::limits::Limits,
    model::{Labels, Metrics},
};

/// How often the hooks' rates are taken.
const INTERVAL: Duration = Duration::from_secs(1);
/// The process's own CPU is averaged over about this many seconds, so one query costs no coverage.
const OWN_AVERAGE_SECONDS: f64 = 60.0;
/// What the process uses in its first seconds, loading programs and symbols, is not held against the hooks.
const START_UP: Duration = Duration::from_secs(10);

/// Programs that the budget may attach for only part of the time.
pub trait Hook: Send + 'static {
    /// How the programs are entered, and how many run for each call that `calls_by_cpu` counts.
    fn traps(&self) -> (Trap, u32);
    /// The cost of one counted call, if the hook knows it better than [`Trap::seconds`].
    fn measured_cost(&self) -> Option<Duration> {
        None
    }
    /// Calls so far on each CPU, unscaled, those that a filter turned away included.
    fn calls_by_cpu(&self) -> Vec<u64>;
    /// The calls that entered so far, if `calls_by_cpu` also counts traps that stay attached for
    /// longer, such as those at exits. The scale follows this count.
    fn entries(&self) -> Option<u64> {
        None
    }
    /// Attaches the programs.
    fn attach(&mut self) -> Result<()>;
    /// Detaches the programs, keeping their counts. They may be detached already.
    fn detach(&mut self);
    /// Times only one in `factor` of the calls that would be timed. False if the hook cannot.
    fn thin(&mut self, _factor: u32) -> bool {
        false
    }
    /// Ends a period of estimates: calls [`Tally::settle`] with `scale` on each count.
    fn settle(&mut self, scale: f64);
}

/// Turns a kernel counter into one that is scaled up for the time its hook was detached.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    settled_raw: u64,
    total: f64,
}

impl Tally {
    /// The estimate, given the kernel's count and the scale from [`Budgeted::with`].
    pub fn read(&self, raw: u64, scale: f64) -> f64 {
        self.total + raw.saturating_sub(self.settled_raw) as f64 * scale
    }

    /// Fixes the estimate so far; later counts get a scale of their own.
    pub fn settle(&mut self, raw: u64, scale: f64) {
        *self = Self { settled_raw: raw, total: self.read(raw, scale) };
    }
}

/// A hook under the budget. Dropping it detaches and drops the hook.
pub struct Budgeted<H: Hook>(Arc<Watched<H>>);

impl<H: Hook> Budgeted<H> {
    /// Gives the hook, and the scale for what it has counted since it was last settled.
    pub fn with<T>(&self, read: impl FnOnce(&mut H, f64) -> T) -> T {
        let mut metered = self.0.metered.lock();
        let scale = metered.scale();
        read(&mut metered.hook, scale)
    }

    /// The share of calls that the hook observes now: 1 while its counts are exact.
    pub fn coverage(&self) -> f64 {
        self.0.control.lock().coverage()
    }

    /// The hook's estimated cost now, in CPUs.
    pub fn cost(&self) -> f64 {
        self.0.control.lock().cost()
    }

    /// Whether the budget has ever stepped in.
    pub fn was_limited(&self) -> bool {
        self.0.control.lock().was_limited
    }

    /// Why the budget, having detached the hook, cannot attach it again. It keeps trying.
    pub fn failure(&self) -> Option<String> {
        self.0.control.lock().failure.clone()
    }
}

impl<H: Hook> Drop for Budgeted<H> {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The budget of all hooks.
pub struct Budget {
    allowance: Mutex<Allowance>,
    hooks: Mutex<Vec<Weak<Watched<dyn Hook>>>>,
}

impl Budget {
    /// Starts watching, on a thread that ends after the budget is dropped.
    pub fn start(limits: &Limits) -> Arc<Self> {
        let budget = Arc::new(Self { allowance: Mutex::new(allowance_of(limits)), hooks: Mutex::default() });
        let watched = Arc::downgrade(&budget);
        let governor = thread::Builder::new().name("budget".into()).spawn(move || govern(&watched));
        governor.expect("a thread can be started");
        budget
    }

    /// Applies reloaded limits.
    pub fn set_limits(&self, limits: &Limits) {
        *self.allowance.lock() = allowance_of(limits);
    }

    /// Attaches a hook and watches its cost. `source` and `name` label its coverage metric.
    pub fn add<H: Hook>(&self, source: &'static str, name: &str, mut hook: H) -> Result<Budgeted<H>> {
        hook.attach()?;
        let watched = Arc::new(Watched::new(source, name, hook));
        let weak: Weak<Watched<H>> = Arc::downgrade(&watched);
        self.hooks.lock().push(weak);
        Ok(Budgeted(watched))
    }

    /// Adds each hook's coverage and cost.
    pub fn metrics(&self, out: &mut Metrics) {
        for hook in self.hooks() {
            let labels = Labels::from([("source", hook.source), ("name", hook.name.as_str())]);
            let control = hook.control.lock();
            let help =
                "The share of calls observed: 1 while counts are exact, lower while they are estimates.";
            out.gauge("pilotlight_coverage_ratio", help, labels.clone(), control.coverage());
            let help = "The estimated CPU time that a hook has added to the code it observes.";
            out.counter("pilotlight_hook_cpu_seconds_total", help, labels, control.spent);
        }
    }

    fn hooks(&self) -> Vec<Arc<Watched<dyn Hook>>> {
        let mut hooks = self.hooks.lock();
        hooks.retain(|hook| hook.strong_count() > 0);
        hooks.iter().filter_map(Weak::upgrade).collect()
    }

    fn review(&self, own_cpu: f64, seconds: f64) {
        let hooks = self.hooks();
        let mut demands: Vec<_> = hooks.iter().map(|hook| hook.demand()).collect();
        let allowance = self.allowance.lock().after(own_cpu);
        policy::decide(&mut demands, allowance, seconds);
        hooks.iter().zip(&demands).for_each(|(hook, decided)| hook.obey(decided, seconds));
    }
}

fn allowance_of(limits: &Limits) -> Allowance {
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1) as f64;
    Allowance {
        per_core: limits.cpu_per_core.0.unwrap_or(f64::INFINITY),
        total: limits.cpu.0.map_or(f64::INFINITY, |share| share * cpus),
    }
}

fn govern(budget: &Weak<Budget>) {
    let started = Instant::now();
    let (mut reviewed, mut used, mut own_cpu) = (started, cost::own_cpu_time(), 0.0);
    loop {
        thread::sleep(INTERVAL);
        let Some(budget) = budget.upgrade() else { return };
        let (now, used_now) = (Instant::now(), cost::own_cpu_time());
        let seconds = (now - reviewed).as_secs_f64();
        if now - started > START_UP {
            let latest = used_now.saturating_sub(used).as_secs_f64() / seconds;
            own_cpu += (latest - own_cpu) * (seconds / OWN_AVERAGE_SECONDS).min(1.0);
        }
        (reviewed, used) = (now, used_now);
        budget.review(own_cpu, seconds);
    }
}
