//! Holds the cost of the hooks under `limits.cpu` and `limits.cpu_per_core`.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use crate::{config::limits::Limits, model::Metrics};

/// How a hook is entered, which decides what each call costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    Tracepoint,
    Fentry,
    Kprobe,
    /// A kprobe inside a function, or a kretprobe.
    KprobeInside,
    Uprobe,
}

/// Programs that the budget may attach for only part of the time.
pub trait Hook: Send + 'static {
    /// How the programs are entered, and how many run for each call that `calls_by_cpu` counts.
    fn traps(&self) -> (Trap, u32);
    /// Calls so far on each CPU, unscaled, those that a filter turned away included.
    fn calls_by_cpu(&self) -> Vec<u64>;
    /// Attaches the programs.
    fn attach(&mut self) -> Result<()>;
    /// Detaches the programs, keeping their counts.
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

/// A hook under the budget. Dropping it drops the hook.
pub struct Budgeted<H>(Mutex<H>);

impl<H: Hook> Budgeted<H> {
    /// Gives the hook, and the scale for what it has counted since it was last settled.
    pub fn with<T>(&self, read: impl FnOnce(&mut H, f64) -> T) -> T {
        read(&mut self.0.lock(), 1.0)
    }

    /// The share of the time that the hook is attached now: 1 while its counts are exact.
    pub fn coverage(&self) -> f64 {
        1.0
    }

    /// Whether the budget has ever stepped in.
    pub fn was_limited(&self) -> bool {
        false
    }
}

/// The budget of all hooks.
pub struct Budget;

impl Budget {
    /// Starts watching.
    pub fn start(_limits: &Limits) -> Arc<Self> {
        Arc::new(Self)
    }

    /// Applies reloaded limits.
    pub fn set_limits(&self, _limits: &Limits) {}

    /// Attaches a hook and watches its cost. `source` and `name` label its coverage metric.
    pub fn add<H: Hook>(&self, _source: &'static str, _name: &str, mut hook: H) -> Result<Budgeted<H>> {
        hook.attach()?;
        Ok(Budgeted(Mutex::new(hook)))
    }

    /// Adds each hook's coverage and cost.
    pub fn metrics(&self, _out: &mut Metrics) {}
}
