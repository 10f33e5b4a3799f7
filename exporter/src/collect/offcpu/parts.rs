//! Divides a wait among the states that its thread went through.

use pilotlight_bpf::offcpu::{Cause, Wait};

/// A stretch of a wait in one state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// The value of the label.
    pub state: &'static str,
    pub end: u64,
    pub length: u64,
}

impl Part {
    /// As much of it as lies before `time`.
    pub fn before(self, time: u64) -> Option<Self> {
        let end = self.end.min(time);
        let length = self.length.saturating_sub(self.end - end);
        (length > 0).then_some(Self { end, length, ..self })
    }
}

/// The parts, in order of time. One that is shorter than `min` goes to the longest.
pub fn parts(wait: &Wait, min: u64) -> impl Iterator<Item = Part> + use<> {
    let first = match wait.cause {
        Cause::Sleep => "sleep",
        Cause::Io => "io",
        Cause::Stopped => "stopped",
        Cause::Preempted => "runqueue",
    };
    let runnable = wait.runnable.min(wait.duration);
    let throttled = wait.throttled.min(runnable);
    let mut lengths = [wait.duration - runnable, throttled, runnable - throttled];
    let longest = (0..lengths.len()).max_by_key(|&index| lengths[index]).unwrap_or(0);
    for index in (0..lengths.len()).filter(|&index| index != longest) {
        if lengths[index] < min {
            lengths[longest] += std::mem::take(&mut lengths[index]);
        }
    }
    let mut end = wait.end.saturating_sub(wait.duration);
    [first, "throttled", "runqueue"].into_iter().zip(lengths).filter(|(_, length)| *length > 0).map(
        move |(state, length)| {
            end += length;
            Part { state, end, length }
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divide(cause: Cause, duration: u64, runnable: u64, throttled: u64) -> Vec<(&'static str, u64, u64)> {
        let wait = Wait { cause, start: 0, end: 1000, duration, runnable, throttled };
        parts(&wait, 10).map(|part| (part.state, part.end, part.length)).collect()
    }

    #[test]
    fn a_thread_that_wakes_into_a_spent_quota_and_then_queues_has_three_parts() {
        assert_eq!(
            divide(Cause::Io, 100, 70, 50),
            [("io", 930, 30), ("throttled", 980, 50), ("runqueue", 1000, 20)]
        );
    }

    #[test]
    fn a_part_is_cut_at_the_end_of_the_run() {
        let part = Part { state: "io", end: 1000, length: 100 };
        assert_eq!(part.before(2000), Some(part));
        assert_eq!(part.before(930), Some(Part { end: 930, length: 30, ..part }));
        assert_eq!(part.before(900), None);
    }

    #[test]
    fn a_part_below_the_minimum_is_not_lost() {
        assert_eq!(divide(Cause::Sleep, 100, 3, 0), [("sleep", 1000, 100)]);
        assert_eq!(divide(Cause::Sleep, 100, 97, 0), [("runqueue", 1000, 100)]);
        assert_eq!(divide(Cause::Preempted, 100, 100, 99), [("throttled", 1000, 100)]);
    }
}
