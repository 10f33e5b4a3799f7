//! Holds the cost of the hooks under `limits.cpu` and `limits.cpu_per_core`.

mod cost;
mod cycle;
mod governor;
mod meter;
mod policy;
mod riders;
mod tally;
#[cfg(test)]
mod tests;
mod watched;

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;

pub use self::{
    cost::Trap,
    tally::{HistogramTally, Tally, TimeTally},
};
use self::{
    governor::Governor,
    policy::Allowance,
    watched::{Published, Watched},
};
use crate::{
    config::limits::Limits,
    host::{Host, own_cpu_time},
    model::{Clock, Metrics, vitals},
};

/// How long [`Budgeted::try_with`] waits. Attaching and detaching seldom take longer.
const PATIENCE: Duration = Duration::from_millis(500);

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
    /// Times only one in `period` of the calls that would be timed. False if the hook cannot.
    fn sample_one_in(&mut self, _period: u32) -> bool {
        false
    }
    /// Ends a period of estimates: calls [`Tally::settle`] with `scale` on each count.
    fn settle(&mut self, scale: f64);
}

/// A hook under the budget. Dropping it detaches and drops the hook.
pub struct Budgeted<H: Hook>(Arc<Watched<H>>);

impl<H: Hook> Budgeted<H> {
    /// Gives the hook, and the scale for what it has counted since it was last settled. It waits
    /// while the budget attaches or detaches the hook.
    pub fn with<T>(&self, read: impl FnOnce(&mut H, f64) -> T) -> T {
        self.0.lend(&mut self.0.meter.lock(), read)
    }

    /// Like [`Self::with`], but gives up on a hook that is slow to attach or detach: at once, if it had to last time.
    pub fn try_with<T>(&self, read: impl FnOnce(&mut H, f64) -> T) -> Option<T> {
        self.try_with_for(if self.0.is_overdue.load(Relaxed) { Duration::ZERO } else { PATIENCE }, read)
    }

    /// Like [`Self::with`], but waits no longer than `patience`.
    pub fn try_with_for<T>(&self, patience: Duration, read: impl FnOnce(&mut H, f64) -> T) -> Option<T> {
        let meter = self.0.meter.try_lock_for(patience);
        self.0.is_overdue.store(meter.is_none(), Relaxed);
        Some(self.0.lend(&mut *meter?, read))
    }

    /// The share of calls that the hook observes now: 1 while its counts are exact.
    pub fn coverage(&self) -> f64 {
        self.0.control.lock().coverage()
    }

    /// For how long, in all, the coverage has been below 1.
    pub fn estimated(&self) -> Duration {
        self.0.published.estimated()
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
    host: Host,
    allowance: Mutex<Allowance>,
    hooks: Mutex<Vec<Weak<Watched<dyn Hook>>>>,
    /// Apart from the hooks, so that a scrape never holds one, nor is the last to let it go.
    published: Mutex<Vec<Arc<Published>>>,
    rides: Mutex<Vec<riders::Ride>>,
}

impl Budget {
    /// Starts watching, on a thread that ends after the budget is dropped.
    pub fn start(limits: &Limits, host: &Host) -> Result<Arc<Self>> {
        let budget = Arc::new(Self::new(limits, host.clone()));
        let (watched, clock) = (Arc::downgrade(&budget), host.clock.clone());
        let governor = vitals::spawn("budget", move || govern(&watched, &*clock));
        governor.context("cannot start the budget's thread")?;
        Ok(budget)
    }

    fn new(limits: &Limits, host: Host) -> Self {
        let allowance = Mutex::new(allowance_of(limits, &host));
        Self {
            host,
            allowance,
            hooks: Mutex::default(),
            published: Mutex::default(),
            rides: Mutex::default(),
        }
    }

    /// Applies reloaded limits.
    pub fn set_limits(&self, limits: &Limits) {
        *self.allowance.lock() = allowance_of(limits, &self.host);
    }

    /// Attaches a hook and watches its cost. `source` and `name` label its coverage metric.
    pub fn add<H: Hook>(&self, source: &'static str, name: &str, mut hook: H) -> Result<Budgeted<H>> {
        hook.attach()?;
        let watched = Arc::new(Watched::new(source, name, hook, self.host.clock.clone()));
        let weak: Weak<Watched<H>> = Arc::downgrade(&watched);
        self.hooks.lock().push(weak);
        self.published.lock().push(watched.published.clone());
        Ok(Budgeted(watched))
    }

    /// Adds each hook's coverage and cost, as of the last review.
    pub fn metrics(&self, out: &mut Metrics) {
        self.published.lock().iter().for_each(|published| published.metrics(out));
    }

    /// The hooks that are in use. The others are forgotten.
    fn hooks(&self) -> Vec<Arc<Watched<dyn Hook>>> {
        self.published.lock().retain(|published| !published.is_withdrawn());
        let mut hooks = self.hooks.lock();
        hooks.retain(|hook| hook.strong_count() > 0);
        hooks.iter().filter_map(Weak::upgrade).collect()
    }
}

fn allowance_of(limits: &Limits, host: &Host) -> Allowance {
    Allowance {
        per_core: limits.cpu_per_core.0.unwrap_or(f64::INFINITY),
        total: limits.cpu.0.map_or(f64::INFINITY, |share| share * host.online_cpus().len() as f64),
    }
}

fn govern(budget: &Weak<Budget>, clock: &dyn Clock) {
    let mut governor = Governor::new(clock.now(), own_cpu_time());
    loop {
        vitals::progress();
        thread::sleep(Duration::from_nanos(governor.due().saturating_sub(clock.now())));
        let Some(budget) = budget.upgrade() else { return };
        for cycle in governor.review(&budget, clock.now(), own_cpu_time()) {
            cycle.spawn();
        }
    }
}
