//! The wait for NET_RX and the time in it, as estimated from one set of programs.

use pilotlight_bpf::probe::Timer;

use crate::{
    collect::budget::{HistogramTally, Tally},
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
    busy: Vec<Tally>,
}

impl ReceiveTally {
    /// Leaves out what `timer` has counted so far.
    pub fn starting_now(timer: &Timer) -> Self {
        let busy = vec![Tally::default(); timer.busy_by_cpu().len()];
        let mut tally = Self { waits: HistogramTally::default(), busy };
        tally.settle(timer, 0.0);
        tally
    }

    /// See [`Tally::settle`].
    pub fn settle(&mut self, timer: &Timer, scale: f64) {
        self.waits.settle(&timer.waits(), scale);
        self.busy.iter_mut().zip(timer.busy_by_cpu()).for_each(|(tally, raw)| tally.settle(raw, scale));
    }

    /// See [`Tally::read`].
    pub fn read(&self, timer: &Timer, scale: f64) -> ReceiveTimes {
        let busy = self.busy.iter().zip(timer.busy_by_cpu());
        ReceiveTimes {
            waits: self.waits.read(&timer.waits(), scale),
            busy_seconds: busy.map(|(tally, raw)| tally.read(raw, scale) / 1e9).collect(),
        }
    }
}
