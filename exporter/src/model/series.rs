//! The one bound on every set of series.

use std::{borrow::Borrow, collections::BTreeMap};

/// A value for each series. Past the limit, a new series shares an overflow row with others, so that
/// totals stay right.
#[derive(Clone, Debug)]
pub struct SeriesTable<K, V> {
    limit: usize,
    rows: BTreeMap<K, V>,
    /// Outside the limit, so the callers' overflow keys must have few values.
    overflow: BTreeMap<K, V>,
}

impl<K: Ord, V> SeriesTable<K, V> {
    /// An empty table for at most `limit` series.
    pub fn new(limit: usize) -> Self {
        Self { limit, rows: BTreeMap::new(), overflow: BTreeMap::new() }
    }

    /// Changes the limit. Series that exist stay, since a counter must not fall.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// Whether `key` has a row of its own, or would get one.
    pub fn admits<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.rows.len() < self.limit || self.rows.contains_key(key)
    }

    /// The row of `key`; or, if the table is full, that of the overflow key that `fold` makes of it.
    /// `new` makes a row that does not exist yet.
    pub fn row(&mut self, key: K, fold: impl FnOnce(K) -> K, new: impl FnOnce(&K) -> V) -> &mut V {
        if self.admits(&key) {
            self.rows.entry(key).or_insert_with_key(new)
        } else {
            self.overflow_row(fold(key), new)
        }
    }

    /// The row of an overflow key, for what has lost its own key on the way here.
    pub fn overflow_row(&mut self, key: K, new: impl FnOnce(&K) -> V) -> &mut V {
        self.overflow.entry(key).or_insert_with_key(new)
    }

    /// Frees the room of the series that `keep` turns down. Overflow rows stay.
    pub fn retain(&mut self, keep: impl FnMut(&K, &mut V) -> bool) {
        self.rows.retain(keep);
    }

    /// Every row, the overflow rows last.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.rows.iter().chain(&self.overflow)
    }

    /// Every row's value.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.rows.values_mut().chain(self.overflow.values_mut())
    }

    /// The number of series, without the overflow rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_past_the_limit_fold_and_no_count_is_lost() {
        let mut table = SeriesTable::new(2);
        let count = |table: &mut SeriesTable<&str, u32>, key| *table.row(key, |_| "other", |_| 0) += 1;
        ["a", "b", "c", "a", "d"].into_iter().for_each(|key| count(&mut table, key));
        table.set_limit(1);
        ["b", "e"].into_iter().for_each(|key| count(&mut table, key));
        assert_eq!(table.iter().collect::<Vec<_>>(), [(&"a", &2), (&"b", &2), (&"other", &3)]);

        table.retain(|_, _| false);
        count(&mut table, "e");
        assert_eq!(table.iter().collect::<Vec<_>>(), [(&"e", &1), (&"other", &3)]);
    }
}
