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

/// Growing waits between the attempts at one request.
#[derive(Default)]
pub struct Backoff {
    attempts: u32,
    doubtful: u32,
}

impl Backoff {
    /// How long to wait after a failure; `None` to give up.
    pub fn after(&mut self, retry: Retry) -> Option<Duration> {
        self.doubtful += u32::from(retry == Retry::FewTimes);
        let asked = match retry {
            Retry::After(asked) => asked.min(MAX_RETRY_AFTER),
            Retry::FewTimes if self.doubtful < FEW_TIMES => Duration::ZERO,
            Retry::FewTimes | Retry::Never => return None,
        };
        let own = (FIRST_BACKOFF * (1 << self.attempts.min(8))).min(MAX_BACKOFF);
        self.attempts += 1;
        Some(jittered(asked, 1.0, 1.5).max(jittered(own, 0.5, 1.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fleet_that_failed_together_does_not_return_together() {
        let wait_after_outage = |_| {
            let mut backoff = Backoff::default();
            (0..20).map(|_| backoff.after(Retry::SOON).unwrap()).last().unwrap().as_secs()
        };
        let waits: Vec<u64> = (0..200).map(wait_after_outage).collect();
        assert!(waits.iter().all(|wait| (15..=30).contains(wait)), "{waits:?}");
        let busiest_second =
            (15..=30).map(|second| waits.iter().filter(|&&wait| wait == second).count()).max();
        assert!(busiest_second < Some(60), "{waits:?}");
    }

    #[test]
    fn a_request_that_may_be_at_fault_is_given_up() {
        let mut backoff = Backoff::default();
        assert_eq!(std::iter::from_fn(|| backoff.after(Retry::FewTimes)).count(), 4);
    }
}
