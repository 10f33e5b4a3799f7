//! The reader of `struct histogram` in `c/histogram.h`.

use std::{
    array, io,
    ops::Range,
    os::fd::BorrowedFd,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::mapped::Mapped;

/// The number of buckets. The last holds all that is too long for the others: over 181 seconds.
pub const BUCKETS: usize = 254;
/// The Prometheus index, at schema 3, of bucket 0, which holds all up to 2^-24 seconds.
pub const FIRST_INDEX: i32 = -192;
/// The size of one histogram in the kernel.
pub const ROW_BYTES: usize = ROW_WORDS * 8;
const ROW_WORDS: usize = BUCKETS + 2;

/// The value for a program's `bucket_bounds`: the most whole nanoseconds that each bucket holds.
pub fn bounds() -> [i64; 256] {
    let finite = |bucket: usize| ((f64::from(FIRST_INDEX + bucket as i32) / 8.0).exp2() * 1e9) as i64;
    array::from_fn(|bucket| if bucket < BUCKETS - 1 { finite(bucket) } else { i64::MAX })
}

/// The sum of some histograms at one moment.
#[derive(Clone, Debug)]
pub struct Counts {
    /// The sum of all durations.
    pub nanoseconds: u64,
    /// The longest duration, in nanoseconds.
    pub longest: u64,
    pub buckets: [u64; BUCKETS],
}

impl Counts {
    /// Each bucket that is not empty, with its count.
    pub fn used_buckets(&self) -> impl Iterator<Item = (usize, u64)> {
        self.buckets.iter().copied().enumerate().filter(|(_, count)| *count > 0)
    }
}

/// An array of histograms, read without a system call.
pub struct Rows(Mapped);

impl Rows {
    /// Maps an array of `rows` histograms.
    pub fn map(array: BorrowedFd<'_>, rows: usize) -> io::Result<Self> {
        Mapped::array(array, rows * ROW_BYTES).map(Self)
    }

    /// Adds up some rows.
    pub fn sum(&self, rows: Range<usize>) -> Counts {
        let mut counts = Counts { nanoseconds: 0, longest: 0, buckets: [0; BUCKETS] };
        for row in self.words(rows).chunks_exact(ROW_WORDS) {
            counts.nanoseconds = counts.nanoseconds.wrapping_add(row[0].load(Relaxed));
            counts.longest = counts.longest.max(row[1].load(Relaxed));
            counts.buckets.iter_mut().zip(&row[2..]).for_each(|(sum, count)| *sum += count.load(Relaxed));
        }
        counts
    }

    /// Empties rows that no program writes any more.
    pub fn clear(&self, rows: Range<usize>) {
        self.words(rows).iter().for_each(|word| word.store(0, Relaxed));
    }

    fn words(&self, rows: Range<usize>) -> &[AtomicU64] {
        &self.0.words()[rows.start * ROW_WORDS..rows.end * ROW_WORDS]
    }
}
