use std::time::{Duration, SystemTime};

/// A second, in the unit of [`Clock::now`].
pub const SECOND: u64 = 1_000_000_000;

/// The two clocks of a machine.
pub trait Clock: Send + Sync {
    /// Nanoseconds of `CLOCK_MONOTONIC`, the clock of the kernel's records.
    fn now(&self) -> u64;

    /// The wall clock, which may be stepped in either direction.
    fn wall(&self) -> SystemTime;

    /// A recent moment of [`Self::now`], by the wall clock as it is set now.
    fn wall_at(&self, moment: u64) -> SystemTime {
        self.wall() - Duration::from_nanos(self.now().saturating_sub(moment))
    }
}
