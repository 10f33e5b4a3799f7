//! `.gopclntab`, the table that Go's runtime needs and `strip` leaves: function names and frame sizes.
//!
//! The layout is that of Go 1.18 and later (`runtime/symtab.go`).

mod lines;

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::{Elf, Function, Source, relocations::pointer_at, source::number};
use crate::arch::INSTRUCTION_ALIGNMENT;

const MAGIC_1_18: u64 = 0xffff_fff0;
const MAGIC_1_20: u64 = 0xffff_fff1;
const HEADER_BYTES: u64 = 72;
const MAX_FUNCTIONS: u64 = 2 << 20;
const MAX_PC_TABLE_BYTES: u64 = 16 << 10;
/// The offset of `textStart` in the header, and those of `minpc` and `text` in `runtime.moduledata`.
const HEADER_TEXT: u64 = 24;
const MODULE_FIRST_PC_AND_TEXT: [u64; 2] = [160, 176];
/// Records lie in the order of their functions, so this much of them is read at a time.
const RECORDS_BYTES: u64 = 16 << 10;

/// The function table of one Go program: 8 bytes a function. The rest stays in the file.
#[derive(Debug)]
pub struct GoTable {
    magic: u64,
    /// Its own, and that of the code.
    address: u64,
    text: u64,
    /// The offsets of its parts in the file.
    units: u64,
    files: u64,
    names: u64,
    pc_tables: u64,
    records: u64,
    /// Each function's offset from `text`, and its record's from `records`; then the end of the last.
    functions: Vec<[u32; 2]>,
}

/// One function's record.
#[derive(Debug)]
pub struct GoFunction {
    pub address: u64,
    size: u32,
    /// Nothing lies above it on the stack, as with `runtime.goexit`.
    pub is_root: bool,
    /// It moves to another stack, so its frame size does not lead to its caller.
    pub switches_stack: bool,
    record: u64,
    name: u64,
    frame_sizes: u64,
}

impl GoTable {
    /// The table of a Go program; `None` for any other file, and unless it is certain where its code starts.
    pub fn read(elf: &Elf) -> Result<Option<Self>> {
        let section = elf.section(".gopclntab").or(elf.section(".data.rel.ro.gopclntab"));
        let place = section.map(|section| (section.offset, section.address)).or_else(|| search(elf));
        let Some((offset, address)) = place else { return Ok(None) };
        let Some(mut table) = Self::parse(elf, offset)? else { return Ok(None) };
        let first = u64::from(table.functions[0][0]);
        // Go 1.26 no longer puts the start of the code in the table's header.
        let text = pointer_at(elf, address.wrapping_add(HEADER_TEXT)).or_else(|| {
            let module = elf.section(".go.module")?.address;
            let [first_pc, text] =
                MODULE_FIRST_PC_AND_TEXT.map(|at| pointer_at(elf, module.wrapping_add(at)));
            text.filter(|text| first_pc == Some(text.wrapping_add(first)))
        });
        let Some(text) = text else { return Ok(None) };
        (table.text, table.address) = (text, address);
        Ok(Some(table))
    }

    fn parse(elf: &Elf, offset: u64) -> Result<Option<Self>> {
        let Some(header) = elf.source.read(offset, HEADER_BYTES).ok().filter(|header| is_header(header))
        else {
            return Ok(None);
        };
        let word = |index: usize| number::<8>(&header, 8 + 8 * index).unwrap_or(0);
        let (count, records) = (word(0), offset.saturating_add(word(7)));
        ensure!(count <= MAX_FUNCTIONS, "the file has more than {MAX_FUNCTIONS} functions");
        elf.require_room(count * 8, "Go functions")?;
        let mut functions = Vec::with_capacity(count as usize + 1);
        for piece in elf.source.pieces(records, (count + 1) * 8, 8) {
            let pair = |pair: &[u8]| [0, 4].map(|at| number::<4>(pair, at).unwrap_or(0) as u32);
            functions.extend(piece?.chunks_exact(8).map(pair));
        }
        Ok(functions.is_sorted_by_key(|function| function[0]).then_some(Self {
            magic: number::<4>(&header, 0).unwrap_or(0),
            address: 0,
            text: 0,
            units: offset.saturating_add(word(4)),
            files: offset.saturating_add(word(5)),
            names: offset.saturating_add(word(3)),
            pc_tables: offset.saturating_add(word(6)),
            records,
            functions,
        }))
    }

    /// The start and size of the function that holds `address`, if it is Go's. This reads nothing.
    pub fn extent(&self, address: u64) -> Option<(u64, u32)> {
        self.find(address).map(|(start, size, _)| (start, size))
    }

    /// The function that holds `address`, if it is Go's.
    pub fn function(&self, source: &Source, address: u64) -> Result<Option<GoFunction>> {
        let Some((address, size, record)) = self.find(address) else { return Ok(None) };
        let offset = self.records.saturating_add(record.into());
        let record = source.read(offset, self.flags_at() as u64 + 1)?;
        let field = |at| number::<4>(&record, at).context("a Go function's record is cut short");
        Ok(Some(GoFunction {
            address,
            size,
            is_root: record[self.flags_at()] & 1 != 0,
            switches_stack: record[self.flags_at()] & 2 != 0,
            record: offset,
            name: field(4)?,
            frame_sizes: field(16)?,
        }))
    }

    /// A function's name.
    pub fn name(&self, source: &Source, function: &GoFunction) -> Result<Vec<u8>> {
        source.read_name(self.names.saturating_add(function.name))
    }

    /// How far the function has moved the stack pointer since its entry, at `address`, and for which
    /// addresses that holds.
    pub fn frame_size(
        &self,
        source: &Source,
        function: &GoFunction,
        address: u64,
    ) -> Result<Option<(u32, Range<u64>)>> {
        self.value(source, function, function.frame_sizes, address)
    }

    fn flags_at(&self) -> usize {
        if self.magic == MAGIC_1_18 { 37 } else { 41 }
    }

    /// What one of a function's tables has for `address`, unless that is negative, and for which addresses it holds.
    fn value(
        &self,
        source: &Source,
        function: &GoFunction,
        table: u64,
        address: u64,
    ) -> Result<Option<(u32, Range<u64>)>> {
        if table == 0 {
            return Ok(None);
        }
        let step = u64::from(INSTRUCTION_ALIGNMENT);
        let address_of = |steps: u64| {
            function.address.saturating_add(steps.saturating_mul(step).min(function.size.into()))
        };
        for length in [256, 4096, MAX_PC_TABLE_BYTES] {
            let table = source.read_up_to(self.pc_tables.saturating_add(table), length)?;
            if let Some((size, steps)) = value_at(&table, address.wrapping_sub(function.address) / step) {
                return Ok(u32::try_from(size)
                    .ok()
                    .map(|size| (size, address_of(steps.start)..address_of(steps.end))));
            }
        }
        Ok(None)
    }

    /// The memory that this takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.functions)
    }

    pub(super) fn functions(&self, elf: &Elf, visit: &mut dyn FnMut(Function<'_>)) -> Result<()> {
        let with_records = &self.functions[..self.functions.len() - 1];
        ensure!(with_records.is_sorted_by_key(|function| function[1]), "Go's function table is damaged");
        elf.source.name_table(self.names, self.units.saturating_sub(self.names), elf.room / 2, |names| {
            let (mut read_from, mut records) = (0, Vec::new());
            for pair in self.functions.windows(2) {
                let [start, record] = pair[0];
                if (record - read_from) as usize + 8 > records.len() {
                    records =
                        elf.source.read_up_to(self.records.saturating_add(record.into()), RECORDS_BYTES)?;
                    read_from = record;
                }
                let name = number::<4>(&records, (record - read_from) as usize + 4);
                if let Some(name) = names.at(name.context("a Go function's record is cut short")?) {
                    let (address, size) = (self.text.wrapping_add(start.into()), (pair[1][0] - start).into());
                    visit(Function { name, address, size, indirect: false });
                }
            }
            Ok(())
        })
    }

    /// A function's start, its size and its record's offset.
    fn find(&self, address: u64) -> Option<(u64, u32, u32)> {
        let offset = address.checked_sub(self.text)?;
        let after = self.functions.partition_point(|function| u64::from(function[0]) <= offset);
        let ([start, record], [end, _]) =
            (self.functions[after.checked_sub(1)?], *self.functions.get(after)?);
        Some((self.text + u64::from(start), end - start, record))
    }
}

/// The magic number, two zeros, the alignment of instructions and the pointer size.
fn is_header(bytes: &[u8]) -> bool {
    matches!(number::<4>(bytes, 0), Some(MAGIC_1_18 | MAGIC_1_20))
        && bytes.get(4..8) == Some(&[0, 0, INSTRUCTION_ALIGNMENT, 8])
}

/// An external linker folds the table of a position-independent program into `.data.rel.ro`. Gives its
/// offset and its address.
fn search(elf: &Elf) -> Option<(u64, u64)> {
    elf.section(".go.buildinfo")?;
    let section = elf.section(".data.rel.ro")?;
    let mut passed = 0;
    for piece in elf.source.table(section.offset, section.size, 8).ok()? {
        let piece = piece.ok()?;
        match piece.chunks_exact(8).position(is_header) {
            Some(index) => {
                let into = passed + 8 * index as u64;
                return Some((section.offset + into, section.address.wrapping_add(into)));
            }
            None => passed += piece.len() as u64,
        }
    }
    None
}

/// A PC-value table is pairs of varints: a zigzag change of the value, and for how many steps of
/// the instructions' alignment it holds.
fn value_at(mut table: &[u8], offset: u64) -> Option<(i64, Range<u64>)> {
    let mut varint = || gimli::leb128::read::unsigned(&mut table_reader(&mut table)?).ok();
    let (mut value, mut end) = (-1i64, 0u64);
    loop {
        let change = varint().filter(|&change| change != 0 || end == 0)?;
        value = value.wrapping_add((change >> 1) as i64 ^ -((change & 1) as i64));
        let start = end;
        end = end.checked_add(varint()?)?;
        if offset < end {
            return Some((value, start..end));
        }
    }
}

/// Splits the next varint off `table`.
fn table_reader<'a>(table: &mut &'a [u8]) -> Option<gimli::EndianSlice<'a, gimli::LittleEndian>> {
    let length = table.iter().position(|byte| byte & 0x80 == 0)? + 1;
    Some(gimli::EndianSlice::new(table.split_off(..length)?, gimli::LittleEndian))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn frame_sizes_follow_a_prologue_and_an_epilogue() {
        // 0 for 7 bytes, 8 for 7 more, 40 for 130, then 0 again for 1.
        let table = [2, 7, 16, 7, 64, 0x82, 1, 79, 1, 0];
        let sizes = [0, 6, 7, 14, 143, 144, 145].map(|offset| value_at(&table, offset));
        assert_eq!(
            sizes,
            [
                Some((0, 0..7)),
                Some((0, 0..7)),
                Some((8, 7..14)),
                Some((40, 14..144)),
                Some((40, 14..144)),
                Some((0, 144..145)),
                None
            ]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_table_never_names_an_address_before_its_function(
            words in vec(prop_oneof![4 => 0..300u64, 1 => any::<u64>()], 7),
            count in 0..4u64,
            body in vec(prop_oneof![3 => Just(0u8), 1 => any::<u8>()], 0..400),
            address in 0..70_000u64,
        ) {
            let header = [0x0800_0000_ffff_fff1 | u64::from(INSTRUCTION_ALIGNMENT) << 48, count].into_iter().chain(words).flat_map(u64::to_le_bytes);
            let source = Source::Memory(Vec::from_iter(header.chain(body)).into());
            let elf = Elf::new(source.clone(), Default::default());
            if let Ok(Some(table)) = GoTable::parse(&elf, 0) {
                let _ = table.functions(&elf, &mut |_| {});
                if let Ok(Some(function)) = table.function(&source, address) {
                    prop_assert!(function.address <= address);
                    let _ = table.name(&source, &function);
                    let _ = table.lines(&elf, &function, 0, address);
                    if let Ok(Some((_, addresses))) = table.frame_size(&source, &function, address) {
                        let end = function.address + u64::from(function.size);
                        prop_assert!(addresses.contains(&address) && addresses.end <= end);
                    }
                }
            }
        }
    }
}
