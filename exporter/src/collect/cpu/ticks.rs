//! Compares the ticks that the sampler saw on a CPU with the time that has passed. The kernel skips the
//! sampler while some other programs run, and counts nothing itself.

use crate::model::SECOND;

/// A timer that has been silent this long was stopped by its CPU going offline between two looks.
const SILENCE: u64 = 3 * SECOND;

pub(super) struct Ticks {
    period: u64,
    /// When the timer was last seen to tick, and its count then.
    last: (u64, u64),
    /// Ticks that were due and have not been seen, in nanoseconds; timers are a little late or early.
    owed: i64,
}

/// What a look at a timer shows. Each has the number of ticks that were skipped.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Running(u64),
    Stopped(u64),
}

impl Ticks {
    pub fn new(period: u64, now: u64, count: u64) -> Self {
        Self { period, last: (now, count), owed: 0 }
    }

    pub fn advance(&mut self, now: u64, count: u64) -> Progress {
        let (elapsed, seen, period) =
            (now - self.last.0, count.saturating_sub(self.last.1), self.period as i64);
        if seen == 0 {
            return if elapsed < SILENCE {
                Progress::Running(0)
            } else {
                Progress::Stopped(elapsed / self.period)
            };
        }
        self.owed = (self.owed + elapsed as i64 - seen as i64 * period).max(-period);
        let skipped = (self.owed / period - 1).max(0);
        self.owed -= skipped * period;
        self.last = (now, count);
        Progress::Running(skipped as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = SECOND / 100;

    #[test]
    fn a_late_tick_is_no_loss_and_a_missing_one_is() {
        let mut ticks = Ticks::new(PERIOD, 0, 0);
        let seen = [(1, 99), (2, 200), (3, 299), (4, 350)]
            .map(|(second, count)| ticks.advance(second * SECOND, count));
        // Of the 50 that are missing, one may still come.
        assert_eq!(seen, [0, 0, 0, 49].map(Progress::Running));
    }

    #[test]
    fn a_timer_that_falls_silent_has_stopped() {
        let mut ticks = Ticks::new(PERIOD, 0, 7);
        assert_eq!(ticks.advance(2 * SECOND, 7), Progress::Running(0));
        assert_eq!(ticks.advance(4 * SECOND, 7), Progress::Stopped(400));
    }
}
