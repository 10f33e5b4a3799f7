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

/// The value for a program's `bucket_guesses`: for each scale, the bucket of each number below 256, times 16
/// to the power of that scale.
pub fn guesses<const ENTRIES: usize>() -> [u8; ENTRIES] {
    let bounds = bounds();
    array::from_fn(|entry| {
        let least = (entry as i64 % 256) << (entry / 256 * 4);
        bounds.partition_point(|&bound| bound < least) as u8
    })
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
    pub(super) const NONE: Self = Self { nanoseconds: 0, longest: 0, buckets: [0; BUCKETS] };

    /// Each bucket that is not empty, with its count.
    pub fn used_buckets(&self) -> impl Iterator<Item = (usize, u64)> {
        self.buckets.iter().copied().enumerate().filter(|(_, count)| *count > 0)
    }
}

/// An array with a histogram in each element, read without a system call.
pub struct Rows {
    array: Mapped,
    /// In words: the size of an element, and where in it the histogram lies.
    stride: usize,
    offset: usize,
}

impl Rows {
    /// Maps an array of `rows` histograms.
    pub fn map(array: BorrowedFd<'_>, rows: usize) -> io::Result<Self> {
        Self::within(array, rows, ROW_BYTES, 0)
    }

    /// Maps an array of `rows` elements of `bytes`, each with a histogram at `offset`.
    pub fn within(array: BorrowedFd<'_>, rows: usize, bytes: usize, offset: usize) -> io::Result<Self> {
        Ok(Self { array: Mapped::array(array, rows * bytes)?, stride: bytes / 8, offset: offset / 8 })
    }

    /// Adds up some rows.
    pub fn sum(&self, rows: Range<usize>) -> Counts {
        let mut counts = Counts::NONE;
        for row in self.words(rows) {
            counts.nanoseconds = counts.nanoseconds.wrapping_add(row[0].load(Relaxed));
            counts.longest = counts.longest.max(row[1].load(Relaxed));
            counts.buckets.iter_mut().zip(&row[2..]).for_each(|(sum, count)| *sum += count.load(Relaxed));
        }
        counts
    }

    /// Empties rows that no program writes any more.
    pub fn clear(&self, rows: Range<usize>) {
        self.words(rows).flatten().for_each(|word| word.store(0, Relaxed));
    }

    fn words(&self, rows: Range<usize>) -> impl Iterator<Item = &[AtomicU64]> {
        rows.map(|row| &self.array.words()[row * self.stride + self.offset..][..ROW_WORDS])
    }
}

#[cfg(test)]
mod root_tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Instance, probe::run_with};

    skeleton!("probe_bucket");

    /// The upper bounds of schema 3 between one half and one, as Prometheus's Go client has them.
    const FRACTIONS: [f64; 8] = [
        0.5,
        0.545_253_866_332_628_8,
        0.594_603_557_501_360_5,
        0.648_419_777_325_504_8,
        0.707_106_781_186_547_5,
        0.771_105_412_703_970_4,
        0.840_896_415_253_714_4,
        0.917_004_043_204_671_1,
    ];

    /// The Prometheus definition: the least index whose bound is not below the value.
    fn expected_bucket(nanoseconds: u64) -> u32 {
        let bound = |index: i32| FRACTIONS[index.rem_euclid(8) as usize] * 2f64.powi(index.div_euclid(8) + 1);
        let holds = |bucket: &u32| nanoseconds as f64 / 1e9 <= bound(FIRST_INDEX + *bucket as i32);
        (0..BUCKETS as u32 - 1).find(holds).unwrap_or(BUCKETS as u32 - 1)
    }

    fn kernel_bucket() -> impl Fn(u64) -> u32 {
        let instance = Instance::load_alone(skel::ProbeBucketSkelBuilder::default(), |open| {
            let constants = open.maps.rodata_data.as_mut().unwrap();
            (constants.bucket_bounds, constants.bucket_guesses) = (bounds(), guesses());
            Ok(())
        });
        let instance = instance.expect("loading BPF programs needs root");
        move |nanoseconds| run_with(&instance.progs.bucket_of, &mut [nanoseconds]).unwrap()
    }

    #[test]
    fn the_kernel_agrees_with_prometheus_on_both_sides_of_every_bound() {
        let bucket_of = kernel_bucket();
        let edges = bounds().into_iter().take(BUCKETS - 1).flat_map(|bound| [bound - 1, bound, bound + 1]);
        for nanoseconds in edges.chain([0, i64::MAX]).map(|edge| edge as u64) {
            assert_eq!(bucket_of(nanoseconds), expected_bucket(nanoseconds), "{nanoseconds} ns");
        }
        assert_eq!(FIRST_INDEX + bucket_of(1_000_000_000) as i32, 0, "one second is in the bucket it bounds");
    }

    #[test]
    fn the_kernel_agrees_with_prometheus_on_both_sides_of_every_power_of_two() {
        let bucket_of = kernel_bucket();
        for nanoseconds in (0..63).flat_map(|power| [(1 << power) - 1, 1 << power]) {
            assert_eq!(bucket_of(nanoseconds), expected_bucket(nanoseconds), "{nanoseconds} ns");
        }
    }

    #[test]
    fn the_kernel_agrees_with_prometheus_at_any_duration() {
        let bucket_of = kernel_bucket();
        proptest!(ProptestConfig::with_cases(5000), |(bits: u64, shift in 1..64u32)| {
            prop_assert_eq!(bucket_of(bits >> shift), expected_bucket(bits >> shift));
        });
    }
}
