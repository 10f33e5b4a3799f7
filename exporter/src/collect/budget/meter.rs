//! Measures one hook: what it costs, and for what share of the time it has counted.

use std::sync::Arc;

use anyhow::Result;

use super::{Hook, policy::Setting};
use crate::model::{Clock, SECOND};

/// A hook, and the period of estimates that it is in.
pub(super) struct Meter<H: ?Sized> {
    clock: Arc<dyn Clock>,
    /// Where the current period began; while exact, where the rate was last taken.
    start: CallCount,
    /// Once the hook is detached, the seconds for which it counted in this period.
    counted_for: Option<f64>,
    is_attached: bool,
    sample_period: u32,
    /// The share of its cost that an untimed call saves; 0 if it cannot sample.
    pub timing_share: f64,
    /// The estimated CPU seconds that the hook has cost, up to `start` or to when it was detached.
    pub spent: f64,
    hook: H,
}

/// A hook's counts at one moment.
pub(super) struct CallCount {
    pub time: u64,
    by_cpu: Vec<u64>,
    entries: Option<u64>,
}

/// What was seen while a hook was attached for a part of a cycle.
pub(super) struct Observed {
    /// When attaching began.
    pub began: u64,
    /// The hook's cost on each CPU, if it were exact.
    pub demand: Vec<f64>,
    /// The seconds for which its traps were paid.
    pub paid_for: f64,
}

/// Never 0, so that it can be divided by.
pub(super) fn seconds_between(earlier: u64, later: u64) -> f64 {
    (later.saturating_sub(earlier) as f64 / SECOND as f64).max(1e-6)
}

impl CallCount {
    fn of<H: Hook + ?Sized>(hook: &H, clock: &dyn Clock) -> Self {
        Self { by_cpu: hook.calls_by_cpu(), entries: hook.entries(), time: clock.now() }
    }

    fn total(&self) -> u64 {
        self.by_cpu.iter().sum()
    }

    fn since(&self, earlier: &Self) -> impl Iterator<Item = u64> {
        let before = earlier.by_cpu.iter().chain(std::iter::repeat(&0));
        self.by_cpu.iter().zip(before).map(|(now, before)| now.saturating_sub(*before))
    }
}

impl<H: Hook> Meter<H> {
    /// Takes over a hook that is attached.
    pub fn new(mut hook: H, clock: Arc<dyn Clock>) -> Self {
        Self {
            timing_share: if hook.sample_one_in(1) { hook.traps().0.timing_share() } else { 0.0 },
            start: CallCount::of(&hook, &*clock),
            counted_for: None,
            is_attached: true,
            sample_period: 1,
            spent: 0.0,
            clock,
            hook,
        }
    }
}

impl<H: Hook + ?Sized> Meter<H> {
    /// Gives the hook, and the scale for what it has counted in this period.
    pub fn lend<T>(&mut self, read: impl FnOnce(&mut H, f64) -> T) -> T {
        let scale = self.scale();
        read(&mut self.hook, scale)
    }

    /// For a hook that stays attached: its cost on each CPU since this was last asked, if it were exact.
    pub fn take_demand(&mut self) -> Vec<f64> {
        let now = self.count();
        let demand = self.demand(&self.start, &now);
        self.pay_until(&now);
        self.start = now;
        demand
    }

    /// Has the hook time one call in `period`.
    pub fn sample_one_in(&mut self, period: u32) {
        if std::mem::replace(&mut self.sample_period, period) != period {
            self.hook.sample_one_in(period);
        }
    }

    /// Fixes the estimates so far, and attaches. Returns the counts once that is done.
    pub fn begin_period(&mut self) -> Result<CallCount> {
        let (scale, now) = (self.scale(), self.count());
        if self.is_attached {
            self.pay_until(&now);
        }
        (self.start, self.counted_for) = (now, None);
        self.hook.settle(scale);
        if !self.is_attached {
            self.hook.attach().inspect_err(|_| self.hook.detach())?;
            self.is_attached = true;
        }
        Ok(self.count())
    }

    /// Detaches until the next period. `attached` is what [`Self::begin_period`] returned.
    ///
    /// A hook starts counting at some moment of a slow attach, and stops at some moment of a slow
    /// detach. The calls counted in those, at the rate seen between them, tell for how long.
    pub fn pause(&mut self, attached: &CallCount) -> Observed {
        let detaching = self.count();
        self.detach();
        let end = self.count();
        let least = seconds_between(attached.time, detaching.time);
        let most = seconds_between(self.start.time, end.time);
        let seconds_of = |of: fn(&CallCount) -> u64| match of(&detaching).saturating_sub(of(attached)) {
            0 => most,
            calls => least * of(&end).saturating_sub(of(&self.start)) as f64 / calls as f64,
        };
        let paid_for = seconds_of(CallCount::total).min(most);
        self.counted_for = Some(seconds_of(|count| count.entries.unwrap_or_else(|| count.total())));
        self.pay_until(&end);
        Observed { began: self.start.time, demand: self.demand(attached, &detaching), paid_for }
    }

    pub fn detach(&mut self) {
        self.hook.detach();
        self.is_attached = false;
    }

    /// It grows while the hook is detached, so that counters go on at the rate last seen.
    fn scale(&self) -> f64 {
        let elapsed = seconds_between(self.start.time, self.clock.now());
        self.counted_for.map_or(1.0, |counted| (elapsed / counted).max(1.0))
    }

    fn count(&self) -> CallCount {
        CallCount::of(&self.hook, &*self.clock)
    }

    fn demand(&self, earlier: &CallCount, later: &CallCount) -> Vec<f64> {
        let (trap, programs) = self.hook.traps();
        let measured = self.hook.measured_cost().map(|cost| cost.as_secs_f64());
        let each = measured.unwrap_or_else(|| trap.seconds() * f64::from(programs));
        let seconds = seconds_between(earlier.time, later.time);
        later.since(earlier).map(|calls| (calls as f64 * each / seconds).min(1.0)).collect()
    }

    fn pay_until(&mut self, end: &CallCount) {
        let cpus: f64 = self.demand(&self.start, end).iter().sum();
        let share = Setting { sample_period: self.sample_period, duty: 1.0 }.cost(self.timing_share);
        self.spent += cpus * share * seconds_between(self.start.time, end.time);
    }
}
