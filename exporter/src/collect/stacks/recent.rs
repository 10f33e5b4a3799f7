//! Where the time of slow calls went: the CPU samples that fell within them.

use std::collections::VecDeque;

use pilotlight_bpf::raw_sample::{Context, Origin};

use crate::model::{SECOND, Stack};

/// Samples are kept this long for a call to end.
const LONGEST_CALL: u64 = 5 * SECOND;
const MAX_RECENT_SAMPLES: usize = 16_384;

/// A task's calls stay with its thread; an interrupt's with its CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Runner {
    Thread(u32),
    Interrupt(u32),
}

impl From<&Origin> for Runner {
    fn from(origin: &Origin) -> Self {
        if origin.context == Context::Task { Self::Thread(origin.tid) } else { Self::Interrupt(origin.cpu) }
    }
}

/// The latest CPU samples, in order of time.
#[derive(Default)]
pub(super) struct RecentSamples(VecDeque<(u64, Runner, Stack)>);

impl RecentSamples {
    pub fn push(&mut self, origin: &Origin, stack: &Stack) {
        while self.0.front().is_some_and(|(time, ..)| time + LONGEST_CALL < origin.time)
            || self.0.len() >= MAX_RECENT_SAMPLES
        {
            self.0.pop_front();
        }
        self.0.push_back((origin.time, origin.into(), stack.clone()));
    }

    /// The samples within a call that has just ended.
    pub fn within(&self, call: &Origin) -> Vec<Stack> {
        let during = self.0.iter().rev().take_while(|(time, ..)| time + call.duration >= call.time);
        during
            .filter(|(time, runner, _)| *time <= call.time && *runner == call.into())
            .map(|(.., stack)| stack.clone())
            .collect()
    }
}
