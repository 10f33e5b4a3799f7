//! Fewer stacks that stand for the same totals, as if they had been sampled at a lower rate.

use std::{cmp::Reverse, sync::Arc};

use super::interner::Interner;
use crate::model::{ProfileBuilder, Sample};

/// What a sample takes in a table, without its frames.
const SAMPLE_BYTES: usize = 160;
/// No room is too small for this many stacks.
const FEWEST: usize = 64;

/// A sum of samples from the disk that stays within its memory.
#[derive(Default)]
pub struct Sum {
    samples: ProfileBuilder,
    bytes: usize,
}

impl Sum {
    pub fn add(&mut self, sample: Sample) {
        let (before, bytes) = (self.samples.len(), bytes_of(&sample));
        self.samples.add(sample);
        self.bytes += (self.samples.len() - before) * bytes;
    }

    /// Thins several sums until they fit in `room`, with the frames and labels that they hold in `interner`.
    pub fn fit(sums: &mut [&mut Self], interner: &mut Interner, room: usize) {
        let total = |sums: &[&mut Self], interner: &Interner| {
            interner.bytes() + sums.iter().map(|sum| sum.bytes).sum::<usize>()
        };
        if total(sums, interner) <= room {
            return;
        }
        interner.sweep();
        while total(sums, interner) > room / 4 * 3 {
            let Some(largest) = sums.iter_mut().max_by_key(|sum| sum.samples.len()) else { return };
            let before = largest.samples.len();
            let kept = thin(std::mem::take(*largest).into_samples(), (before / 3 * 2).max(FEWEST));
            kept.into_iter().for_each(|sample| largest.add(sample));
            let is_stuck = largest.samples.len() >= before;
            interner.sweep();
            if is_stuck {
                return;
            }
        }
    }

    pub fn into_samples(self) -> Vec<Sample> {
        self.samples.into_samples()
    }
}

fn bytes_of(sample: &Sample) -> usize {
    SAMPLE_BYTES + size_of_val(sample.stack.frames())
}

/// At most about `most` samples. Each set of labels keeps its totals, unless there are too many sets, when the
/// lightest are folded. A heavy stack keeps its own too. Light ones are taken in runs of neighbours, and one
/// of each run, drawn by weight, stands for it.
pub fn thin(mut samples: Vec<Sample>, most: usize) -> Vec<Sample> {
    if samples.len() <= most {
        return samples;
    }
    let sets = fold_lightest(&mut samples, most / 2);
    // Stacks with the same callers become neighbours.
    samples.sort_unstable_by(|left, right| {
        let path = |sample: &Sample| sample.stack.frames().iter().rev().map(Arc::as_ptr).collect::<Vec<_>>();
        left.labels.cmp(&right.labels).then_with(|| path(left).cmp(&path(right)))
    });
    let least = least_weight(&samples, most.saturating_sub(sets).max(1));
    let (mut kept, mut random) = (Vec::new(), fastrand::Rng::with_seed(0));
    for set in samples.chunk_by(|left, right| left.labels == right.labels) {
        let mut run: Option<Sample> = None;
        for sample in set {
            if sample.value >= least {
                kept.push(sample.clone());
                continue;
            }
            let own = run.get_or_insert_with(|| Sample { count: 0, value: 0, ..sample.clone() });
            (own.count, own.value) = (own.count + sample.count, own.value + sample.value);
            if random.u64(..own.value.max(1)) < sample.value {
                own.stack = sample.stack.clone();
            }
            kept.extend(run.take_if(|own| own.value >= least));
        }
        kept.extend(run);
    }
    kept
}

/// The weight from which a stack is kept as it is, if the others are to make runs of it and `most` are left.
fn least_weight(samples: &[Sample], most: usize) -> u64 {
    let mut weights: Vec<u64> = samples.iter().map(|sample| sample.value).collect();
    weights.sort_unstable_by_key(|&weight| Reverse(weight));
    let mut rest: u128 = weights.iter().map(|&weight| u128::from(weight)).sum();
    for (heavy, &weight) in weights.iter().enumerate().take(most) {
        let share = rest.div_ceil((most - heavy) as u128) as u64;
        if weight < share {
            return share;
        }
        rest -= u128::from(weight);
    }
    u64::MAX
}

/// Folds the labels of all but the `most` heaviest sets, and says how many sets are left as they were.
fn fold_lightest(samples: &mut [Sample], most: usize) -> usize {
    samples.sort_unstable_by(|left, right| left.labels.cmp(&right.labels));
    let mut sets: Vec<_> = samples.chunk_by_mut(|left, right| left.labels == right.labels).collect();
    sets.sort_by_cached_key(|set| Reverse(set.iter().map(|sample| sample.value).sum::<u64>()));
    let whole = sets.len().min(most);
    for set in &mut sets[whole..] {
        let folded = Arc::new(set[0].labels.folded());
        set.iter_mut().for_each(|sample| sample.labels = folded.clone());
    }
    whole
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Frames, Labels};

    #[test]
    fn thinning_keeps_each_pods_total_and_heavy_stacks_and_nearly_keeps_each_callers_share() {
        let (frames, mut samples) = (Frames::default(), Vec::new());
        let mut add = |pod: &str, names: [&str; 2], count: u64| {
            let stack = names.iter().map(|name| frames.marker(name)).collect();
            samples.push(Sample {
                stack,
                labels: Arc::new(Labels::from([("pod", pod)])),
                count,
                value: count * 10,
            });
        };
        (0..3000).for_each(|leaf| add("web", [&format!("parse{leaf}"), "parse"], 1));
        (0..1000).for_each(|leaf| add("web", [&format!("send{leaf}"), "send"], 1));
        add("web", ["hot", "main"], 500);
        add("dns", ["rare", "main"], 1);
        let kept = thin(samples, 200);
        let total = |wanted: &dyn Fn(&Sample) -> bool| {
            kept.iter().filter(|own| wanted(own)).map(|own| own.count).sum::<u64>()
        };
        let under = |name: &str| {
            total(&|own| own.stack.functions_from_root().any(|(_, line)| &*line.function == name))
        };
        assert!(kept.len() <= 200, "{}", kept.len());
        assert_eq!(["web", "dns"].map(|pod| total(&|own| own.labels.get("pod") == pod)), [4500, 1]);
        assert_eq!((under("hot"), under("rare")), (500, 1));
        assert!(under("parse").abs_diff(3000) <= 25 && kept.iter().all(|own| own.value == own.count * 10));
    }
}
