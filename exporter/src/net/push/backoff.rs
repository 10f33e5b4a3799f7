//! How long a sink waits before it tries again.

use std::time::Duration;

use super::wire::Retry;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A server that asks for a longer wait is asked again after this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// The attempts that [`Retry::FewTimes`] allows.
const FEW_TIMES: u32 = 5;

/// A random duration between two multiples of `base`, so that a fleet's nodes do not move in step.
pub fn jittered(base: Duration, least: f64, most: f64) -> Duration {
    base.mul_f64(least + (most - least) * fastrand::f64())
}

/// The failures of one request that may be its own fault.
#[derive(Default)]
pub struct Tries(u32);

impl Tries {
    /// The least wait after a failure; `None` to give up.
    pub fn after(&mut self, retry: Retry) -> Option<Duration> {
        self.0 += u32::from(retry == Retry::FewTimes);
        match retry {
            Retry::After(asked) => Some(asked.min(MAX_RETRY_AFTER)),
            Retry::FewTimes if self.0 < FEW_TIMES => Some(Duration::ZERO),
            Retry::FewTimes | Retry::Never => None,
        }
    }
}

/// Growing waits while a back end takes nothing.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// How long to wait after a failure, and no less than the server `asked`.
    pub fn wait(&mut self, asked: Duration) -> Duration {
        let own = (FIRST_BACKOFF * (1 << self.0.min(8))).min(MAX_BACKOFF);
        self.0 += 1;
        jittered(asked, 1.0, 1.5).max(jittered(own, 0.5, 1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fleet_that_failed_together_does_not_return_together() {
        let wait_after_outage = |_| {
            let mut backoff = Backoff::default();
            (0..20).map(|_| backoff.wait(Duration::ZERO)).last().unwrap().as_secs()
        };
        let waits: Vec<u64> = (0..200).map(wait_after_outage).collect();
        assert!(waits.iter().all(|wait| (15..=30).contains(wait)), "{waits:?}");
        let busiest_second =
            (15..=30).map(|second| waits.iter().filter(|&&wait| wait == second).count()).max();
        assert!(busiest_second < Some(60), "{waits:?}");
    }

    #[test]
    fn a_request_that_may_be_at_fault_is_given_up() {
        let mut tries = Tries::default();
        assert_eq!(std::iter::from_fn(|| tries.after(Retry::FewTimes)).count(), 4);
    }
}
