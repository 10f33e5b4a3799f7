//! Rings that carry nothing. A program writes to its CPU's, for the interrupt that wakes a reader.

use std::{
    os::fd::{AsFd, AsRawFd},
    thread,
};

use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use crate::{instance::create_map, ring::Reader};

/// Each update of a map of maps waits for a grace period, which threads can share.
const CPUS_OF_A_THREAD: usize = 8;
const STACKS_BETWEEN_CLEARINGS: u32 = 32;

/// One for each CPU.
#[derive(Default)]
pub(crate) struct Bells {
    rings: Vec<(u32, MapHandle, Reader)>,
    stacks: u32,
}

impl Bells {
    /// Fills an array of maps with rings of `bytes` each.
    pub fn fill(array: &MapHandle, bytes: u32) -> Result<Self> {
        let create = |cpu| {
            let ring = create_map(MapType::RingBuf, "bell", 0, 0, bytes)?;
            Reader::of(&ring).map(|reader| (cpu, ring, reader))
        };
        let rings = (0..array.max_entries()).map(create).collect::<Result<Vec<_>>>()?;
        let put = |(cpu, ring, _): &(u32, MapHandle, Reader)| {
            array.update(&cpu.to_ne_bytes(), &ring.as_fd().as_raw_fd().to_ne_bytes(), MapFlags::ANY)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = rings
                .chunks(CPUS_OF_A_THREAD)
                .map(|some| scope.spawn(move || some.iter().try_for_each(put)))
                .collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap_or(Ok(())))
        })?;
        Ok(Self { rings, stacks: 0 })
    }

    /// To be called for each stack that is read.
    pub fn make_room(&mut self, is_last: bool) {
        self.stacks = if is_last { 0 } else { (self.stacks + 1) % STACKS_BETWEEN_CLEARINGS };
        if self.stacks == 0 {
            self.rings.iter_mut().for_each(|(.., reader)| reader.clear());
        }
    }
}
