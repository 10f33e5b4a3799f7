//! Where the time of slow calls went: the CPU samples that fell within them.

use std::{collections::VecDeque, sync::Arc};

use pilotlight_bpf::stack_ring::{Context, Origin};
use rustc_hash::FxHashMap;

use super::SECOND;
use crate::model::{Labels, ProfileBuilder, Sample, Stack};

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

#[derive(Default)]
struct Calls {
    count: u64,
    nanoseconds: u64,
    inside: FxHashMap<Stack, u64>,
}

/// Slow calls by their caller's stack.
#[derive(Default)]
pub(super) struct SlowCalls(FxHashMap<(Stack, Arc<Labels>), Calls>);

impl SlowCalls {
    pub fn add(&mut self, call: &Sample, inside: &[Stack]) {
        let calls = self.0.entry((call.stack.clone(), call.labels.clone())).or_default();
        calls.count += call.count;
        calls.nanoseconds += call.value;
        inside.iter().for_each(|stack| *calls.inside.entry(stack.clone()).or_default() += call.count);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Each CPU sample claims one `period` of its calls' time, as far as that goes. Most calls are
    /// shorter than a period and hold no sample, so this is done over all calls, not call by call.
    /// The rest, asleep or unsampled, stays with the call.
    pub fn into_samples(self, period: u64) -> Vec<Sample> {
        let mut samples = ProfileBuilder::default();
        for ((stack, labels), calls) in self.0 {
            let seen: u64 = calls.inside.values().sum();
            // The call keeps a nanosecond, since back ends drop a sample whose value is zero.
            let each = period.min(calls.nanoseconds.saturating_sub(1) / seen.max(1));
            for (stack, count) in calls.inside {
                samples.add(Sample { stack, labels: labels.clone(), count: 0, value: count * each });
            }
            samples.add(Sample { stack, labels, count: calls.count, value: calls.nanoseconds - seen * each });
        }
        samples.into_samples()
    }
}
