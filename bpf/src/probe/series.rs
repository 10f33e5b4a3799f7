//! The series of a probe that is split by some keys.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use libbpf_rs::{MapCore, MapFlags};

use super::{MAX_ARGUMENTS, TEXT_BYTES, Timer, histogram::ROW_BYTES, skel::types};
use crate::kernel;

/// The series of calls that get none of their own, and the only one of a probe that is not split.
pub const OVERFLOW_SERIES: u32 = 0;

/// Keys that have the same labels, such as the containers of a pod, share a series.
const KEYS_PER_SERIES: u32 = 4;
const SPARE_KEYS: u32 = 128;
const MOST_SHARDS: usize = 4;

/// What a probe is split by.
#[derive(Clone, Debug, Default)]
pub struct Split {
    pub cpu: bool,
    pub comm: bool,
    pub cgroup: bool,
    /// Whether it is split by any values, and which of them is the result.
    pub arguments: bool,
    pub result: Option<usize>,
    /// Series are numbered from 1 to this.
    pub max_series: u32,
}

impl Split {
    /// CPUs share this many copies of each series.
    pub(super) fn shards(&self) -> usize {
        if self.cpu { 1 } else { kernel::possible_cpus().next_power_of_two().min(MOST_SHARDS) }
    }

    /// The most keys that the kernel holds.
    pub fn max_keys(&self) -> u32 {
        self.max_series * KEYS_PER_SERIES + SPARE_KEYS
    }

    /// About the kernel memory that each series takes.
    pub fn bytes_per_series(&self) -> u64 {
        (self.shards() * ROW_BYTES + KEYS_PER_SERIES as usize * (size_of::<SeriesKey>() + 72)) as u64
    }
}

/// The values that tell a series; what the probe is not split by is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SeriesKey {
    arguments: [[u8; TEXT_BYTES]; MAX_ARGUMENTS],
    known: u64,
    pub cgroup: u64,
    pub cpu: u64,
    pub comm: [u8; 16],
}

const _: () = assert!(size_of::<SeriesKey>() == size_of::<types::series_key>());

impl SeriesKey {
    /// An argument's text, or its number in the first eight bytes; `None` if it could not be read.
    pub fn argument(&self, index: usize) -> Option<&[u8; TEXT_BYTES]> {
        self.arguments.get(index).filter(|_| self.known >> index & 1 == 1)
    }
}

impl Timer {
    /// Each key that the kernel has seen, with its series.
    pub fn series_keys(&self) -> Vec<(SeriesKey, u32)> {
        let map = &self.instance.maps.series;
        let entry = |key: Vec<u8>| {
            let series = map.lookup(&key, MapFlags::ANY).ok()??;
            Some((bytemuck::pod_read_unaligned(&key), bytemuck::pod_read_unaligned(&series)))
        };
        map.keys().take(map.max_entries() as usize).filter_map(entry).collect()
    }

    /// From now on, counts the calls with `key` in `series`.
    pub fn redirect_key(&self, key: &SeriesKey, series: u32) -> Result<()> {
        Ok(self.instance.maps.series.update(
            bytemuck::bytes_of(key),
            &series.to_ne_bytes(),
            MapFlags::EXIST,
        )?)
    }

    /// Forgets a key. Its next call takes a free series.
    pub fn forget_key(&self, key: &SeriesKey) {
        let _ = self.instance.maps.series.delete(bytemuck::bytes_of(key));
    }

    /// Empties a series that no key has led to for a while, and offers it to new keys.
    pub fn free_series(&mut self, series: u32) -> Result<()> {
        self.histograms.clear(self.rows_of(series));
        self.instance.maps.free_series.update(&[], &series.to_ne_bytes(), MapFlags::ANY)?;
        if let Some(data) = &mut self.instance.maps.bss_data {
            data.series_given += 1;
        }
        Ok(())
    }
}
