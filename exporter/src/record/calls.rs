//! Where the time of calls went.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::{Labels, ProfileBuilder, Sample, Stack};

#[derive(Default)]
struct Calls {
    count: u64,
    nanoseconds: u64,
    inside: FxHashMap<Stack, u64>,
}

/// Calls by their caller's stack.
#[derive(Default)]
pub(super) struct TimedCalls(FxHashMap<(Stack, Arc<Labels>), Calls>);

impl TimedCalls {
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
