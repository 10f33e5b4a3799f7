//! Bounded caches.

use std::{
    hash::Hash,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use rustc_hash::FxHashMap;

use crate::model::{Frame, SECOND};

/// What has not been used for this long is dropped, whatever room there is.
const IDLE: u64 = 600 * SECOND;
const MAX_CACHED_ADDRESSES: usize = 1 << 16;

/// Values by serial number, of which the least recently used go first.
pub struct Cache<V> {
    entries: FxHashMap<u64, (u64, V)>,
}

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self { entries: FxHashMap::default() }
    }
}

impl<V> Cache<V> {
    /// The value for `key`, made if need be, and marked as used at `now`.
    pub fn entry(&mut self, key: u64, now: u64, make: impl FnOnce() -> V) -> &mut V {
        let entry = self.entries.entry(key).or_insert_with(|| (now, make()));
        entry.0 = now;
        &mut entry.1
    }

    pub fn contains(&self, key: u64) -> bool {
        self.entries.contains_key(&key)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.values_mut().map(|(_, value)| value)
    }

    /// The values, the least recently used first.
    pub fn by_age(&mut self) -> Vec<&mut V> {
        let mut entries: Vec<_> = self.entries.values_mut().collect();
        entries.sort_unstable_by_key(|(used, _)| *used);
        entries.into_iter().map(|(_, value)| value).collect()
    }

    /// Evicts what has not been used since `moment`.
    pub fn keep_since(&mut self, moment: u64) {
        self.entries.retain(|_, (used, _)| *used >= moment);
    }

    /// The memory of all values.
    pub fn bytes(&self, bytes: impl Fn(&V) -> usize) -> usize {
        self.entries.values().map(|(_, value)| bytes(value)).sum()
    }

    /// Evicts until at most `most` bytes are left, and says how many are.
    pub fn trim(&mut self, now: u64, most: usize, bytes: impl Fn(&V) -> usize) -> usize {
        self.keep_since(now.saturating_sub(IDLE));
        let mut total = self.bytes(&bytes);
        if total > most {
            let mut by_age: Vec<_> = self.entries.iter().map(|(&key, (used, _))| (*used, key)).collect();
            by_age.sort_unstable();
            for (_, key) in by_age {
                if total > most {
                    total -= self.entries.remove(&key).map_or(0, |(_, value)| bytes(&value));
                }
            }
        }
        total
    }
}

/// Keeps the frame for an address. A table that is full starts again.
pub fn remember<K: Hash + Eq>(
    frames: &mut FxHashMap<K, Arc<Frame>>,
    address: K,
    frame: Arc<Frame>,
) -> Arc<Frame> {
    if frames.len() >= MAX_CACHED_ADDRESSES {
        frames.clear();
    }
    frames.insert(address, frame.clone());
    frame
}

/// Runs a parser on a stranger's file: should it panic, only that file's result is lost.
pub fn guarded<T>(parse: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(parse)).ok()
}
