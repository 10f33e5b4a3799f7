//! The review of all hooks, once a second.

use std::time::Duration;

use super::{Budget, cycle::Cycle, policy};
use crate::model::SECOND;

/// The process's own CPU is averaged over about this many seconds, so one query costs no coverage.
const OWN_AVERAGE_SECONDS: f64 = 60.0;
/// What the process uses in its first seconds, loading programs and symbols, is not held against the hooks.
const START_UP: u64 = 10 * SECOND;

/// What one review leaves for the next. Moments are those of [`crate::model::Clock::now`].
pub(super) struct Governor {
    started: u64,
    reviewed: u64,
    /// The process's CPU time at the last review.
    cpu_time: Duration,
    /// What the process itself uses, in CPUs.
    own_cpu: f64,
}

impl Governor {
    pub fn new(now: u64, cpu_time: Duration) -> Self {
        Self { started: now, reviewed: now, cpu_time, own_cpu: 0.0 }
    }

    /// When to review next: on a whole second, when the collectors wake the machine too.
    pub fn due(&self) -> u64 {
        (self.reviewed + SECOND / 2).next_multiple_of(SECOND)
    }

    /// Divides the budget anew. The caller is to run the cycles that this begins.
    pub fn review(&mut self, budget: &Budget, now: u64, cpu_time: Duration) -> Vec<Cycle> {
        let seconds = super::meter::seconds_between(self.reviewed, now);
        if now - self.started > START_UP {
            let latest = cpu_time.saturating_sub(self.cpu_time).as_secs_f64() / seconds;
            self.own_cpu += (latest - self.own_cpu) * (seconds / OWN_AVERAGE_SECONDS).min(1.0);
        }
        (self.reviewed, self.cpu_time) = (now, cpu_time);

        let payers = budget.hooks().into_iter().filter(|hook| !budget.is_rider(hook));
        let (mut demands, hooks): (Vec<_>, Vec<_>) =
            payers.filter_map(|hook| Some((hook.demand()?, hook))).unzip();
        policy::decide(&mut demands, budget.allowance.lock().after(self.own_cpu), seconds);
        let cycles = hooks.iter().zip(&demands).filter_map(|(hook, decided)| hook.apply(decided)).collect();
        budget.follow_carriers();
        cycles
    }
}
