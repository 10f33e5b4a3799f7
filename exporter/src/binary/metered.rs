//! Stops the DWARF parser when it takes too much. A few bytes can describe any number of rows, ranges
//! and nested functions, and the parser has no limits of its own; but it does give up when a read fails.

use std::{borrow::Cow, cell::Cell, ptr};

use gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};
use pilotlight_bpf::allocator::Gauge;

use super::{NoRoom, dwarf};

const MAX_STACK_BYTES: usize = 256 << 10;

/// What parsing may still take.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub bytes: usize,
    pub reads: usize,
}

#[derive(Clone, Copy)]
struct Meter {
    allowed: Allowance,
    gauge: Gauge,
    stack_top: usize,
}

thread_local! {
    /// `None` once the allowance is used up.
    static METER: Cell<Option<Meter>> = const { Cell::new(None) };
}

impl Allowance {
    /// Runs a parser on [`Metered`] sections, and takes off what it has read and kept.
    pub fn spend<T>(&mut self, parse: impl FnOnce() -> T) -> anyhow::Result<T> {
        let gauge = Gauge::start();
        METER.set(Some(Meter { allowed: *self, gauge, stack_top: ptr::from_ref(&gauge).addr() }));
        let parsed = parse();
        self.reads = METER.take().ok_or(NoRoom("line tables"))?.allowed.reads;
        self.bytes = self.bytes.saturating_sub(gauge.bytes());
        Ok(parsed)
    }
}

fn charge(reads: usize) -> Result<()> {
    let left = METER.get().and_then(|mut meter| {
        meter.allowed.reads = meter.allowed.reads.checked_sub(reads)?;
        let depth = meter.stack_top.abs_diff(ptr::from_ref(&reads).addr());
        (meter.gauge.bytes() <= meter.allowed.bytes && depth <= MAX_STACK_BYTES).then_some(meter)
    });
    METER.set(left);
    left.map(drop).ok_or(Error::TooManyIterations)
}

/// A section that can be read only within [`Allowance::spend`].
#[derive(Clone, Debug)]
pub(super) struct Metered(pub dwarf::Reader);

impl Metered {
    /// Text is scanned much faster than it is parsed.
    fn scanned(&self) -> Result<&dwarf::Reader> {
        charge(1 + self.len() / 16).map(|()| &self.0)
    }
}

impl Reader for Metered {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn empty(&mut self) {
        self.0.empty();
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.0.truncate(length)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.0.offset_from(&base.0)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        self.0.offset_id()
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        self.0.lookup_offset_id(id)
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let found = self.0.find(byte);
        charge(1 + found.unwrap_or(self.len()) / 16).and(found)
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.0.skip(length)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        self.0.split(length).map(Self)
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        self.scanned()?.to_slice()
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        Reader::to_string(self.scanned()?)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        self.scanned()?.to_string_lossy()
    }

    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        charge(1)?;
        self.0.read_slice(buffer)
    }
}
