//! Reads records in place from a BPF ring buffer.
//!
//! libbpf's reader cannot look at a record and leave it, which is needed to put stacks and process
//! records in order of time.

use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Context, Result};
use libbpf_rs::MapCore;

use crate::{arch::PAGE_BYTES, mapped::Mapped};

const BUSY: u64 = 1 << 31;
const DISCARDED: u64 = 1 << 30;
const HEADER_BYTES: usize = 8;
const LARGEST_RECORD: usize = 66 * PAGE_BYTES;

/// The reading end of one ring.
pub(crate) struct Reader {
    size: usize,
    consumer: Mapped,
    /// The producer's position, the data, and as much of the data again as a record can wrap into.
    producer: Mapped,
}

impl Reader {
    pub fn of(ring: &impl MapCore) -> Result<Self> {
        let size = ring.max_entries() as usize;
        let map_part = |offset, bytes, access| {
            Mapped::new(ring.as_fd(), offset, bytes, access).context("cannot map a ring")
        };
        Ok(Self {
            consumer: map_part(0, PAGE_BYTES, libc::PROT_READ | libc::PROT_WRITE)?,
            producer: map_part(PAGE_BYTES, PAGE_BYTES + size + LARGEST_RECORD.min(size), libc::PROT_READ)?,
            size,
        })
    }

    /// The oldest record, if there is one and it is complete. It is aligned to 8 bytes.
    pub fn peek(&self) -> Option<&[u8]> {
        let (offset, length) = self.oldest()?;
        // SAFETY: the kernel does not reuse a record's space before `advance`, which needs `&mut self`.
        unsafe { self.producer.bytes(PAGE_BYTES + offset + HEADER_BYTES, length) }
    }

    /// Gives up the oldest record.
    pub fn advance(&mut self) {
        if let Some((_, length)) = self.oldest() {
            let position = &self.consumer.words()[0];
            position
                .store(position.load(Acquire) + (length + HEADER_BYTES).next_multiple_of(8) as u64, Release);
        }
    }

    /// Gives up all records unread.
    pub fn clear(&mut self) {
        self.consumer.words()[0].store(self.producer.words()[0].load(Acquire), Release);
    }

    fn oldest(&self) -> Option<(usize, usize)> {
        let (position, words) = (self.consumer.words()[0].load(Acquire), self.producer.words());
        let offset = position as usize & (self.size - 1);
        let header =
            (position < words[0].load(Acquire)).then(|| words[(PAGE_BYTES + offset) / 8].load(Acquire))?;
        (header & BUSY == 0).then_some((offset, (header & (DISCARDED - 1)) as usize))
    }
}
