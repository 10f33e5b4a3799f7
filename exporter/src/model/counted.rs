//! Occurrences that are counted in full, and the sampled stacks among which they are shared out.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Labels, ProfileKind, SeriesTable, Stack};

/// The most stacks that a pool tells apart.
const POOL_STACKS: usize = 8;
/// The most that a table does.
const MAX_COUNTED: usize = 4096;

/// A number of occurrences that a profile is to show exactly.
#[derive(Clone, Debug)]
pub struct Counted {
    pub kind: ProfileKind,
    pub labels: Labels,
    pub count: u64,
    /// The remarks that stand at the root of its stacks, in place of a process, the outermost last.
    pub headings: Vec<String>,
    /// The function in which they happened, which stands in for a stack if none was taken; or empty.
    pub function: String,
    /// `None` if no stack can be taken of them.
    pub stacks: Option<Arc<StackPool>>,
}

/// Sums what differs only in its count.
#[derive(Clone, Debug)]
pub struct CountedTable(SeriesTable<(ProfileKind, Labels, usize), Counted>);

impl Default for CountedTable {
    fn default() -> Self {
        Self(SeriesTable::new(MAX_COUNTED))
    }
}

impl CountedTable {
    /// Past the limit, it keeps its outermost heading and the labels that have few values.
    pub fn add(&mut self, mut new: Counted) {
        let key = |own: &Counted| {
            (own.kind, own.labels.clone(), own.stacks.as_ref().map_or(0, |pool| Arc::as_ptr(pool).addr()))
        };
        let count = std::mem::take(&mut new.count);
        let row = if self.0.admits(&key(&new)) {
            self.0.row(key(&new), |key| key, |_| new)
        } else {
            let headings = new.headings.pop().into_iter().collect();
            let folded = Counted {
                labels: new.labels.folded(),
                headings,
                function: String::new(),
                stacks: None,
                ..new
            };
            self.0.overflow_row(key(&folded), |_| folded)
        };
        row.count += count;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Counted> {
        self.0.iter().map(|(_, counted)| counted)
    }
}

/// The stacks last taken at one place.
#[derive(Debug, Default)]
pub struct StackPool(Mutex<Pool>);

#[derive(Debug, Default)]
struct Pool {
    stacks: Vec<Pooled>,
    is_drawn: bool,
}

/// A stack, with the `context` label of the moment.
#[derive(Clone, Debug)]
pub struct Pooled {
    pub stack: Stack,
    pub context: String,
    pub weight: u64,
}

impl StackPool {
    /// Adds a stack. In a full pool it takes the place and the weight of the lightest.
    pub fn add(&self, new: Pooled) {
        let Pool { stacks, is_drawn } = &mut *self.0.lock();
        if std::mem::take(is_drawn) {
            stacks.clear();
        }
        let same = stacks.iter().position(|own| (&own.stack, &own.context) == (&new.stack, &new.context));
        let lightest = || (0..stacks.len()).min_by_key(|&index| stacks[index].weight);
        match same.or_else(|| lightest().filter(|_| stacks.len() == POOL_STACKS)) {
            Some(index) => stacks[index] = Pooled { weight: stacks[index].weight + new.weight, ..new },
            None => stacks.push(new),
        }
    }

    /// Shares `count` among the stacks by their weights. They stay until newer ones come.
    pub fn draw(&self, count: u64) -> Vec<Pooled> {
        let Pool { stacks, is_drawn } = &mut *self.0.lock();
        *is_drawn = true;
        let shares = apportion(count, stacks.iter().map(|own| own.weight));
        let drawn = stacks.iter().zip(shares).filter(|&(_, share)| share > 0);
        drawn.map(|(own, weight)| Pooled { weight, ..own.clone() }).collect()
    }
}

/// Whole shares of `total` in proportion to `weights`. They add up to it, unless no weight is above 0.
pub fn apportion(total: u64, weights: impl Iterator<Item = u64> + Clone) -> Vec<u64> {
    let all = weights.clone().map(u128::from).sum::<u128>().max(1);
    let (mut passed, mut given) = (0, 0);
    let share = |weight| {
        passed += u128::from(weight);
        let due = ((passed * u128::from(total) + all / 2) / all) as u64;
        due - std::mem::replace(&mut given, due)
    };
    weights.map(share).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::model::Frames;

    #[test]
    fn a_pool_keeps_its_stacks_for_later_counts_until_newer_ones_come() {
        let (pool, frames) = (StackPool::default(), Frames::default());
        let add = |name: &str, weight| {
            pool.add(Pooled {
                stack: Stack::from_iter([frames.marker(name)]),
                context: String::new(),
                weight,
            });
        };
        let draw = |count| -> Vec<String> {
            let name = |own: &Pooled| own.stack.frames()[0].lines[0].function.clone();
            pool.draw(count).iter().map(|own| format!("{} {}", name(own), own.weight)).collect()
        };
        assert!(draw(5).is_empty());
        [("a", 1), ("b", 1), ("a", 2)].into_iter().for_each(|(name, weight)| add(name, weight));
        assert_eq!([draw(400), draw(1)].concat(), ["a 300", "b 100", "a 1"]);
        add("c", 1);
        assert_eq!(draw(7), ["c 7"]);
        add("heavy", 900);
        (0..100).for_each(|index| add(&index.to_string(), 1));
        assert_eq!((draw(1000).len(), &*draw(1000)[0]), (POOL_STACKS, "heavy 900"));
    }

    proptest! {
        #[test]
        fn shares_add_up_and_each_is_within_one_of_its_part(total in 0..1u64 << 40, weights in vec(0..1u64 << 40, 1..20)) {
            let (shares, all) = (apportion(total, weights.iter().copied()), weights.iter().sum::<u64>());
            prop_assert_eq!(shares.iter().sum::<u64>(), total);
            for (share, &weight) in shares.into_iter().zip(&weights) {
                prop_assert!((share as f64 - total as f64 * weight as f64 / all as f64).abs() < 1.001);
            }
            prop_assert_eq!(apportion(all, weights.iter().copied()), weights);
        }
    }
}
