//! Keeps a reading whose cost grows with the node to a small share of the time.

use std::time::Duration;

use nix::time::ClockId;

use crate::model::SECOND;

/// It may run this far ahead of that, so that an incident's first readings are all taken.
const CREDIT: u64 = 60 * SECOND;

/// When the time that it has taken will have been earned. It may take one part in `PARTS`.
#[derive(Default)]
pub struct Pace<const PARTS: u64 = 100>(u64);

impl<const PARTS: u64> Pace<PARTS> {
    pub fn allows(&self, now: u64) -> bool {
        self.0 <= now + CREDIT
    }

    pub fn charge(&mut self, now: u64, taken: Duration) {
        // One that was held up for seconds must not stop the readings for many minutes.
        self.0 = (self.0.max(now) + taken.as_nanos() as u64 * PARTS).min(now + 2 * CREDIT);
    }
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reading_that_is_always_wanted_gets_a_hundredth_of_the_time() {
        let mut pace = Pace::<100>::default();
        let mut takes = |second: &u64| {
            let is_allowed = pace.allows(second * SECOND);
            is_allowed.then(|| pace.charge(second * SECOND, Duration::from_millis(200))).is_some()
        };
        let taken: Vec<u64> = (0..100).filter(&mut takes).collect();
        assert_eq!(taken, [0, 1, 2, 3, 20, 40, 60, 80]);
    }
}
