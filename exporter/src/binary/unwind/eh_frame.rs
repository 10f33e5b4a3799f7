//! Unwind rules from `.eh_frame`, of which only the entries in use are read.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DW_EH_PE_datarel, DW_EH_PE_sdata4, DW_EH_PE_udata4, EhFrameOffset,
    EndianSlice, FrameDescriptionEntry, LittleEndian, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection,
};

use super::{Found, rule::Rule};
use crate::{
    arch::{self, FrameLayout, Value},
    binary::{Elf, Source, source::number},
};

/// One row in this many of the search table is kept in memory.
const BLOCK_ROWS: usize = 64;
const ROW_BYTES: usize = 8;
const MAX_ROWS: u64 = 16 << 20;
const MAX_ENTRY_BYTES: u64 = 256 << 10;
/// Compilers write a dozen bytes.
const MAX_EXPRESSION_BYTES: usize = 128;
/// A section without a search table is read whole, once.
const MAX_UNINDEXED_BYTES: u64 = 32 << 20;

/// The search table: sorted rows of a function's address and its entry's, both relative to `base`.
pub(super) struct EhFrame {
    base: u64,
    /// The rows, if the file has none and they were made here.
    made: Option<Source>,
    rows_offset: u64,
    rows: usize,
    block_starts: Vec<i32>,
    context: Box<UnwindContext<usize>>,
    /// The common entry that was read last, by its address. Most files have two or three.
    common: (u64, Vec<u8>),
}

/// A function's entry, at `offset` of a section that holds only that and its common entry.
struct Entry {
    data: Vec<u8>,
    offset: usize,
    bases: BaseAddresses,
}

impl Entry {
    fn section(&self) -> gimli::EhFrame<EndianSlice<'_, LittleEndian>> {
        gimli::EhFrame::new(&self.data, LittleEndian)
    }

    fn function(&self) -> gimli::Result<FrameDescriptionEntry<EndianSlice<'_, LittleEndian>>> {
        self.section().fde_from_offset(
            &self.bases,
            EhFrameOffset(self.offset),
            gimli::EhFrame::cie_from_offset,
        )
    }
}

impl EhFrame {
    pub(super) fn read(elf: &Elf) -> Option<Self> {
        Self::from_header(elf).or_else(|| Self::from_section(elf))
    }

    fn from_header(elf: &Elf) -> Option<Self> {
        let segment = elf.eh_frame_hdr?;
        let header = elf.source.read(segment.offset, 12).ok()?;
        // Every linker writes these encodings.
        let usual = header[0] == 1
            && [DW_EH_PE_sdata4, DW_EH_PE_udata4].contains(&gimli::DwEhPe(header[1]).format())
            && header[2..4] == [DW_EH_PE_udata4.0, DW_EH_PE_datarel.0 | DW_EH_PE_sdata4.0];
        let rows = number::<4>(&header, 8).filter(|&rows| usual && rows <= MAX_ROWS)?;
        Self::index(elf, segment.address, None, segment.offset.checked_add(12)?, rows as usize)
    }

    fn from_section(elf: &Elf) -> Option<Self> {
        let section = elf.section(".eh_frame").filter(|section| section.size <= MAX_UNINDEXED_BYTES)?;
        elf.require_room(section.size * 2, "unwind data").ok()?;
        let data = elf.source.read(section.offset, section.size).ok()?;
        let eh_frame = gimli::EhFrame::new(&data, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(section.address);
        let mut rows = Vec::new();
        let mut entries = eh_frame.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(function) = partial.parse(gimli::EhFrame::cie_from_offset)
            {
                rows.push([
                    function.initial_address().wrapping_sub(section.address) as i32,
                    function.offset() as i32,
                ]);
            }
        }
        rows.sort_unstable();
        let made =
            Source::Memory(Vec::from_iter(rows.iter().flatten().flat_map(|word| word.to_le_bytes())).into());
        Self::index(elf, section.address, Some(made), 0, rows.len())
    }

    fn index(elf: &Elf, base: u64, made: Option<Source>, rows_offset: u64, rows: usize) -> Option<Self> {
        let mut block_starts = Vec::new();
        let block = BLOCK_ROWS * ROW_BYTES;
        for piece in
            made.as_ref().unwrap_or(&elf.source).pieces(rows_offset, (rows * ROW_BYTES) as u64, block as u64)
        {
            block_starts.extend(piece.ok()?.chunks(block).map(|rows| row(rows)[0]));
        }
        Some(Self {
            base,
            made,
            rows_offset,
            rows,
            block_starts,
            context: Box::default(),
            common: (0, Vec::new()),
        })
    }

    pub(super) fn bytes(&self) -> usize {
        let made = self.made.as_ref().map_or(0, Source::size) as usize;
        size_of::<UnwindContext<usize>>() + size_of_val(&*self.block_starts) + made + self.common.1.capacity()
    }

    /// The entry that may cover `address`.
    fn entry(&mut self, elf: &Elf, address: u64) -> Result<Option<Entry>> {
        let Some(entry_address) = self.search(elf, address)? else { return Ok(None) };
        let mut entry = read_entry(elf, entry_address)?;
        let common_address =
            (entry_address + 4).wrapping_sub(number::<4>(&entry, 4).context("an entry is cut short")?);
        if self.common.0 != common_address {
            self.common = (common_address, read_entry(elf, common_address)?);
        }
        // The two entries are put side by side, as a section that has the function's at its true address.
        let offset = self.common.1.len();
        entry[4..8].copy_from_slice(&(offset as u32 + 4).to_le_bytes());
        let data = [self.common.1.as_slice(), &entry].concat();
        let bases = BaseAddresses::default().set_eh_frame(entry_address.wrapping_sub(offset as u64));
        Ok(Some(Entry { data, offset, bases }))
    }

    /// The addresses of the function that holds `address`.
    pub(super) fn extent(&mut self, elf: &Elf, address: u64) -> Result<Option<Range<u64>>> {
        let Some(entry) = self.entry(elf, address)? else { return Ok(None) };
        let function = entry.function()?;
        Ok(Some(function.initial_address()..function.end_address())
            .filter(|extent| extent.contains(&address)))
    }

    /// The rule at `address`; `None` if no entry covers it.
    pub(super) fn rule(&mut self, elf: &Elf, address: u64) -> Result<Option<Found>> {
        let Some(entry) = self.entry(elf, address)? else { return Ok(None) };
        let (section, function) = (entry.section(), entry.function()?);
        if !function.contains(address) {
            return Ok(None);
        }
        let row = function.unwind_info_for_address(&section, &entry.bases, &mut self.context, address)?;
        let program = |expression: &UnwindExpression<usize>| -> Box<[u8]> {
            let bytes = expression.get(&section).map(|expression| expression.0.slice());
            bytes.ok().filter(|bytes| bytes.len() <= MAX_EXPRESSION_BYTES).unwrap_or_default().into()
        };
        let addresses = row.start_address()..row.end_address();
        let found = |rule| Ok(Some(Found { rule, function: function.initial_address(), addresses }));
        if arch::is_outermost(|register| row.register(register)) {
            return found(Rule::Root);
        }
        let followed = row.registers().filter(|(register, _)| usize::from(register.0) < arch::REGISTER_COUNT);
        let restores = followed.map(|(register, rule)| {
            let value = match rule {
                RegisterRule::SameValue => Value::Register(register.0 as u8, 0),
                RegisterRule::Register(other) => Value::Register(other.0 as u8, 0),
                RegisterRule::Offset(offset) => Value::AtFrame(*offset),
                RegisterRule::ValOffset(offset) => Value::Frame(*offset),
                RegisterRule::Expression(expression) => Value::AtComputed(program(expression)),
                RegisterRule::ValExpression(expression) => Value::Computed(program(expression)),
                _ => Value::Lost,
            };
            (register.0 as u8, value)
        });
        let frame = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Value::Register(register.0 as u8, *offset),
            CfaRule::Expression(expression) => Value::Computed(program(expression)),
        };
        let layout = FrameLayout { frame, restores: restores.collect() };
        found(Rule::Exact { layout, is_signal: function.is_signal_trampoline() })
    }

    /// The address of the entry for the last function that starts at or before `address`.
    fn search(&self, elf: &Elf, address: u64) -> Result<Option<u64>> {
        let wanted = address.wrapping_sub(self.base) as i64;
        let Some(block) =
            self.block_starts.partition_point(|&start| i64::from(start) <= wanted).checked_sub(1)
        else {
            return Ok(None);
        };
        let first = block * BLOCK_ROWS;
        let (offset, length) = (first * ROW_BYTES, BLOCK_ROWS.min(self.rows - first) * ROW_BYTES);
        let rows = self
            .made
            .as_ref()
            .unwrap_or(&elf.source)
            .read(self.rows_offset + offset as u64, length as u64)?;
        let found =
            rows.chunks_exact(ROW_BYTES).map(row).take_while(|row| i64::from(row[0]) <= wanted).last();
        Ok(found.map(|row| self.base.wrapping_add_signed(row[1].into())))
    }
}

fn row(bytes: &[u8]) -> [i32; 2] {
    [0, 4].map(|at| number::<4>(bytes, at).unwrap_or(0) as i32)
}

fn read_entry(elf: &Elf, address: u64) -> Result<Vec<u8>> {
    let mut entry = elf.read_at(address, 256)?;
    let length = number::<4>(&entry, 0).context("an entry is cut short")? + 4;
    ensure!(length <= MAX_ENTRY_BYTES, "an entry is too long");
    if length > entry.len() as u64 {
        entry = elf.read_at(address, length)?;
    }
    entry.truncate(length as usize);
    Ok(entry)
}
