//! The wait for NET_RX and the time in it, as estimated from one set of programs.

use pilotlight_bpf::probe::Timer;

use crate::{
    collect::budget::{HistogramTally, TimeTally},
    model::Histogram,
};

/// What has been measured of NET_RX.
#[derive(Clone, Default)]
pub struct ReceiveTimes {
    pub waits: Histogram,
    /// By CPU.
    pub busy_seconds: Vec<f64>,
}

impl ReceiveTimes {
    /// Adds all of `other`.
    pub fn add(&mut self, other: &Self) {
        self.waits.merge(&other.waits);
        self.add_busy(&other.busy_seconds);
    }

    /// Adds some seconds to each CPU.
    pub fn add_busy(&mut self, by_cpu: &[f64]) {
        self.busy_seconds.resize(self.busy_seconds.len().max(by_cpu.len()), 0.0);
        self.busy_seconds.iter_mut().zip(by_cpu).for_each(|(sum, seconds)| *sum += seconds);
    }
}

/// Turns a timer's counts into estimates.
pub struct ReceiveTally {
    waits: HistogramTally,
    busy: TimeTally,
}

impl ReceiveTally {
    /// Leaves out what `timer` has counted so far.
    pub fn starting_now(timer: &Timer) -> Self {
        let mut tally = Self { waits: HistogramTally::default(), busy: TimeTally::default() };
        tally.settle(timer, 0.0);
        tally
    }

    /// See [`TimeTally::settle`].
    pub fn settle(&mut self, timer: &Timer, scale: f64) {
        self.waits.settle(&timer.waits(), scale);
        self.busy.settle(&timer.busy_by_cpu(), scale);
    }

    /// See [`TimeTally::read`].
    pub fn read(&self, timer: &Timer, scale: f64) -> ReceiveTimes {
        ReceiveTimes {
            waits: self.waits.read(&timer.waits(), scale),
            busy_seconds: self.busy.read(&timer.busy_by_cpu(), scale),
        }
    }
}
