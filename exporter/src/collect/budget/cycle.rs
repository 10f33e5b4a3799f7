//! Attaches and detaches a hook in turn, for as long as it may run only part of the time.

use std::{
    sync::{Arc, Once},
    thread,
    time::Duration,
};

use super::{Hook, meter::CallCount, watched::Watched};
use crate::model::SECOND;

/// The mean length of a cycle. Each differs, so that none keeps step with a periodic workload.
const MEAN_SECONDS: f64 = 1.0;
const SHORTEST_ATTACHMENT_SECONDS: f64 = 0.002;
const LONGEST_SECONDS: f64 = 60.0;
const RETRY_SECONDS: f64 = 5.0;
/// The part of its estimate that a hook's cost keeps when a cycle sees less.
const MEMORY: f64 = 0.25;

/// A hook that cycles. Dropping this gives it back to the governor.
pub(super) struct Cycle {
    hook: Arc<Watched<dyn Hook>>,
    phase: Phase,
}

enum Phase {
    Starting,
    Attached { since: CallCount, cycle_seconds: f64 },
    Detached { began: u64, paid_for: f64 },
    Failed { at: u64 },
}

impl Phase {
    /// When it is over. The duty may change meanwhile, and the end with it.
    fn end(&self, duty: f64) -> u64 {
        let (start, seconds) = match *self {
            Self::Starting => (0, 0.0),
            Self::Attached { ref since, cycle_seconds } => {
                (since.time, (cycle_seconds * duty).max(SHORTEST_ATTACHMENT_SECONDS))
            }
            Self::Detached { began, paid_for } => (began, (paid_for / duty).min(LONGEST_SECONDS)),
            Self::Failed { at } => (at, RETRY_SECONDS),
        };
        start + (seconds * SECOND as f64) as u64
    }
}

impl Cycle {
    pub fn of(hook: Arc<Watched<dyn Hook>>) -> Self {
        Self { hook, phase: Phase::Starting }
    }

    /// Runs the cycle to its end on a thread of its own, since attaching can be slow.
    pub fn spawn(mut self) {
        static WARNED: Once = Once::new();
        let run = move || {
            while self.advance() {
                self.wait();
            }
        };
        if let Err(error) = thread::Builder::new().name("cycle".into()).spawn(run) {
            WARNED
                .call_once(|| tracing::warn!("cannot start a thread, so a hook exceeds its budget: {error}"));
        }
    }

    /// When to call [`Self::advance`], if no review comes first.
    pub fn due(&self) -> u64 {
        let control = self.hook.control.lock();
        if control.is_closed { 0 } else { self.phase.end(control.demand.setting.duty) }
    }

    /// Goes on to the next phase; false if the hook is closed, or may stay attached.
    pub fn advance(&mut self) -> bool {
        let next = match &self.phase {
            Phase::Attached { since, .. } => Some(self.detach(since)),
            _ => self.attach(),
        };
        next.map(|phase| self.phase = phase).is_some()
    }

    fn attach(&self) -> Option<Phase> {
        let hook = &self.hook;
        let mut meter = hook.meter.lock();
        let control = hook.control.lock();
        let setting = (!control.is_closed).then_some(control.demand.setting)?;
        drop(control);
        meter.sample_one_in(setting.sample_period);
        let attached = meter.begin_period();
        drop(meter);

        let failure = attached.as_ref().err().map(|error| format!("{error:#}"));
        let mut control = hook.control.lock();
        let had_failed = std::mem::replace(&mut control.failure, failure).is_some();
        hook.published.update(&control);
        drop(control);
        match attached {
            Ok(since) if setting.duty < 1.0 => {
                Some(Phase::Attached { since, cycle_seconds: MEAN_SECONDS * (0.5 + fastrand::f64()) })
            }
            Ok(_) => {
                hook.announce(setting);
                None
            }
            Err(error) => {
                if !had_failed {
                    tracing::warn!("{}: cannot attach again: {error:#}", hook.title);
                }
                Some(Phase::Failed { at: hook.clock.now() })
            }
        }
    }

    fn detach(&self, since: &CallCount) -> Phase {
        let mut meter = self.hook.meter.lock();
        let mut seen = meter.pause(since);
        let mut control = self.hook.control.lock();
        for (seen, before) in seen.demand.iter_mut().zip(&control.demand.by_cpu) {
            *seen += (before - *seen).max(0.0) * MEMORY;
        }
        (control.demand.by_cpu, control.spent) = (seen.demand, meter.spent);
        Phase::Detached { began: seen.began, paid_for: seen.paid_for }
    }

    fn wait(&self) {
        while let left @ 1.. = self.due().saturating_sub(self.hook.clock.now()) {
            // A review that this just misses is followed by another.
            let mut control = self.hook.control.lock();
            if !control.is_closed {
                self.hook.changed.wait_for(&mut control, Duration::from_nanos(left));
            }
        }
    }
}

impl Drop for Cycle {
    fn drop(&mut self) {
        self.hook.control.lock().is_cycling = false;
    }
}
