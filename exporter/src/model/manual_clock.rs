use std::{
    sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use super::Clock;

/// Clocks that stand still until a test moves them. The monotonic one starts at 0.
#[derive(Default)]
pub struct ManualClock {
    now: AtomicU64,
    stepped_seconds: AtomicI64,
}

impl ManualClock {
    /// Lets time pass.
    pub fn advance(&self, by: Duration) {
        self.now.fetch_add(by.as_nanos() as u64, SeqCst);
    }

    /// Sets the wall clock forward or back.
    pub fn step_wall(&self, seconds: i64) {
        self.stepped_seconds.fetch_add(seconds, SeqCst);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> u64 {
        self.now.load(SeqCst)
    }

    fn wall(&self) -> SystemTime {
        let start = 1_800_000_000 + self.stepped_seconds.load(SeqCst);
        SystemTime::UNIX_EPOCH + Duration::from_secs(start as u64) + Duration::from_nanos(self.now())
    }
}
