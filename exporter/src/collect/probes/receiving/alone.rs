//! The timing of NET_RX as the budget sees it.

use anyhow::Result;
use pilotlight_bpf::{
    Shared,
    probe::{Options, Timer},
};

use super::times::{ReceiveTally, ReceiveTimes};
use crate::collect::budget::{Hook, Trap};

/// It has programs only while no probe carries the timing, and stays under the budget in between, so that
/// its cost goes on from where it was.
#[derive(Default)]
pub struct Alone {
    programs: Option<(Timer, ReceiveTally)>,
    is_attached: bool,
}

impl Alone {
    /// Starts timing with programs of its own, unless it has them.
    pub fn load(&mut self, shared: &Shared) -> Result<()> {
        if self.programs.is_none() {
            let mut timer = Timer::load(shared, Options::RECEIVING_ONLY)?;
            let tally = ReceiveTally::starting_now(&timer);
            timer.time_receiving()?;
            if self.is_attached {
                timer.attach()?;
            }
            self.programs = Some((timer, tally));
        }
        Ok(())
    }

    /// Gives up its programs, and returns what they measured.
    pub fn unload(&mut self, scale: f64) -> ReceiveTimes {
        self.programs.take().map(|(timer, tally)| tally.read(&timer, scale)).unwrap_or_default()
    }

    pub fn programs(&self) -> Option<(&Timer, &ReceiveTally)> {
        self.programs.as_ref().map(|(timer, tally)| (timer, tally))
    }
}

impl Hook for Alone {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 3)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.programs().map(|(timer, _)| timer.traps_by_cpu()).unwrap_or_default()
    }

    fn attach(&mut self) -> Result<()> {
        self.is_attached = true;
        self.programs.as_mut().map_or(Ok(()), |(timer, _)| timer.attach())
    }

    fn detach(&mut self) {
        self.is_attached = false;
        self.programs.iter_mut().for_each(|(timer, _)| timer.detach());
    }

    fn settle(&mut self, scale: f64) {
        self.programs.iter_mut().for_each(|(timer, tally)| tally.settle(timer, scale));
    }
}
