//! The stacks and labels that windows share, and the eviction that keeps them within their memory.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::History;
use crate::model::{Counted, Frames, Labels, Metrics, Pooled, ProfileBuilder, Sample, SeriesTable, Stack};

/// What the allocator, a reference count and a place in a table add to a stack.
const STACK_OVERHEAD_BYTES: usize = 64;
/// About what a set of labels takes.
pub(super) const LABEL_SET_BYTES: usize = 900;
const NO_STACK: &str = "[no stack]";

pub(super) struct Memory {
    history: Arc<History>,
    frames: Arc<Frames>,
    stacks: FxHashSet<Stack>,
    stack_bytes: usize,
    pub stack_labels: SeriesTable<Arc<Labels>, Arc<Labels>>,
    /// The collectors bound these themselves.
    series_labels: FxHashSet<Arc<Labels>>,
    /// What the history and the symbols may take together, and what the symbols do take.
    pub share: usize,
    pub symbol_bytes: usize,
    closed_bytes: usize,
    /// Set when evicting did not help, until a window closes.
    is_full: bool,
    over_memory: u64,
    over_label_sets: u64,
}

impl Memory {
    pub fn new(history: Arc<History>, frames: Arc<Frames>, share: usize, label_sets: usize) -> Self {
        Self {
            history,
            frames,
            stacks: FxHashSet::default(),
            stack_bytes: 0,
            stack_labels: SeriesTable::new(label_sets),
            series_labels: FxHashSet::default(),
            share,
            symbol_bytes: 0,
            closed_bytes: 0,
            is_full: false,
            over_memory: 0,
            over_label_sets: 0,
        }
    }

    /// The shared copy of a stack's labels. Past the limit, a set keeps only the labels that have few values.
    pub fn share_stack_labels(&mut self, labels: Labels) -> Arc<Labels> {
        let fold = |labels: Arc<Labels>| {
            self.over_label_sets += 1;
            Arc::new(labels.folded())
        };
        self.stack_labels.row(Arc::new(labels), fold, Arc::clone).clone()
    }

    /// The shared copy of a series' labels.
    pub fn share_series_labels(&mut self, labels: &Arc<Labels>) -> Arc<Labels> {
        // A copy of our own, since one that the collector holds too would never be freed.
        self.series_labels.get(labels).cloned().unwrap_or_else(|| {
            let own = Arc::new(Labels::clone(labels));
            self.series_labels.insert(own.clone());
            own
        })
    }

    /// The shared copy of a stack; or, with no memory for a new one, a remark that keeps its weight.
    /// `open_bytes` is the memory of unfinished profiles. `release_frames` is the last resort.
    pub fn share_stack(
        &mut self,
        mut stack: Stack,
        open_bytes: impl FnOnce() -> usize,
        release_frames: impl FnOnce(),
    ) -> Stack {
        if let Some(known) = self.stacks.get(&stack) {
            return known.clone();
        }
        let open_bytes = open_bytes();
        if !self.is_full && self.bytes() + open_bytes > self.limit() && !self.make_room(open_bytes) {
            release_frames();
            self.is_full = !self.make_room(open_bytes);
        }
        if self.is_full {
            self.over_memory += 1;
            stack = Stack([self.frames.marker("[over the memory limit]")].into());
        }
        self.stacks.get(&stack).cloned().unwrap_or_else(|| {
            self.stack_bytes += stack_bytes(&stack);
            self.stacks.insert(stack.clone());
            stack
        })
    }

    /// Shares each count among the stacks of its pool. Its labels never fold, so that they stay those of its metric.
    pub fn samples_of<'a>(
        &mut self,
        all: impl Iterator<Item = &'a Counted>,
        open_bytes: usize,
    ) -> Vec<Sample> {
        let mut samples = ProfileBuilder::default();
        for Counted { labels, count, headings, function, stacks, .. } in all {
            let mut drawn = stacks.as_ref().map(|pool| pool.draw(*count)).unwrap_or_default();
            if drawn.is_empty() {
                let names = [function, NO_STACK].into_iter().filter(|name| !name.is_empty());
                let stack = names.map(|name| self.frames.marker(name)).collect();
                drawn.push(Pooled { stack, context: String::new(), weight: *count });
            }
            for Pooled { stack, context, weight } in drawn {
                let headings = headings.iter().map(|text| self.frames.heading(text));
                let stack = stack.frames().iter().cloned().chain(headings).collect();
                let stack = self.share_stack(stack, || open_bytes, || {});
                let labels = self.share_series_labels(&Arc::new(labels.clone().with("context", context)));
                samples.add(Sample { stack, labels, count: weight, value: weight });
            }
        }
        samples.into_samples()
    }

    /// Frees what the history has let go of, and evicts if it is still too large.
    pub fn window_closed(&mut self, open_bytes: usize) {
        self.is_full = false;
        self.sweep();
        if self.bytes() + open_bytes > self.limit() {
            self.make_room(open_bytes);
        }
    }

    pub fn metrics(&self, out: &mut Metrics) {
        out.lost("stacks", "memory_limit", self.over_memory);
        out.lost("stacks", "label_limit", self.over_label_sets);
    }

    fn limit(&self) -> usize {
        self.share.saturating_sub(self.symbol_bytes)
    }

    fn bytes(&self) -> usize {
        let label_sets = self.stack_labels.len() + self.series_labels.len();
        self.closed_bytes + self.stack_bytes + self.frames.bytes() + label_sets * LABEL_SET_BYTES
    }

    /// Gives up old windows until a tenth of the limit is free. False if that cannot be had.
    fn make_room(&mut self, open_bytes: usize) -> bool {
        let mut can_shrink = true;
        loop {
            self.sweep();
            let fits = self.bytes() + open_bytes <= self.limit() / 10 * 9;
            if fits || !can_shrink || self.closed_bytes == 0 {
                return fits;
            }
            // Merging saves a window's own entries; only eviction frees stacks.
            let merge = self.closed_bytes > (self.stack_bytes + self.frames.bytes()) / 2;
            let target = self.closed_bytes / 16 * 15;
            while can_shrink && self.history.bytes() > target {
                can_shrink = self.history.shrink(merge);
            }
        }
    }

    fn sweep(&mut self) {
        let unused = self.stacks.extract_if(|stack| Arc::strong_count(&stack.0) == 1);
        self.stack_bytes -= unused.map(|stack| stack_bytes(&stack)).sum::<usize>();
        self.stacks.shrink_to(2 * self.stacks.len());
        self.frames.sweep();
        // The table holds each set twice, as its key and its value.
        self.stack_labels.retain(|labels, _| Arc::strong_count(labels) > 2);
        self.series_labels.retain(|labels| Arc::strong_count(labels) > 1);
        self.closed_bytes = self.history.bytes();
    }
}

fn stack_bytes(stack: &Stack) -> usize {
    STACK_OVERHEAD_BYTES + size_of_val(stack.frames())
}
