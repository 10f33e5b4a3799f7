//! The DWARF that leads from an address to its lines.

use std::sync::Arc;

use anyhow::Result;
use gimli::{EndianArcSlice, LittleEndian, SectionId};

use super::{
    Elf, demangle,
    metered::{Allowance, Metered},
    source::name_in,
};
use crate::model::{Line, text::printable};

const MAX_INLINED: usize = 32;
/// What DWARF usually takes once its units are parsed, as a multiple of its sections.
const GROWTH: usize = 3;
const LEAST_BYTES: usize = 16 << 10;
/// Several times what compilers' output needs.
const READS_PER_BYTE: usize = 8;
const READS_PER_LOOK_UP: usize = 10_000;

/// How DWARF is read.
pub type Reader = EndianArcSlice<LittleEndian>;

/// Whether the file has line tables of its own.
pub fn has_dwarf(elf: &Elf) -> bool {
    elf.section(".debug_info").is_some() && elf.section(".debug_line").is_some()
}

/// The sections that lead from an address to its lines and inlined functions.
const LINE_SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// What the file's line tables are expected to take.
pub fn line_table_bytes(elf: &Elf) -> usize {
    let sections = LINE_SECTIONS.iter().filter_map(|id| elf.section(id.name()));
    let sizes = sections.map(|section| elf.section_size(section).unwrap_or(0).max(section.size) as usize);
    sizes.fold(0, usize::saturating_add).saturating_mul(GROWTH)
}

/// Inlined functions, files and lines by address. Each unit is parsed when it is first needed.
pub struct LineTables {
    context: addr2line::Context<Metered>,
    /// The memory that is set aside, and what is left of it.
    bytes: usize,
    left: Allowance,
}

impl LineTables {
    /// Loads the DWARF of a linked file, without locations and macros.
    pub fn read(elf: &Elf, supplement: Option<&Elf>) -> Result<Self> {
        let bytes = line_table_bytes(elf)
            .saturating_add(supplement.map_or(0, line_table_bytes))
            .saturating_add(LEAST_BYTES);
        elf.require_room(bytes as u64, "line tables")?;
        let mut left = Allowance { bytes: elf.room, reads: bytes * READS_PER_BYTE };
        let load = |file: &Elf, id: SectionId| {
            let section = file.section(id.name()).filter(|_| LINE_SECTIONS.contains(&id));
            let data = section.map(|section| file.within(elf.room).section_data(section)).transpose()?;
            anyhow::Ok(Metered(Reader::new(data.unwrap_or_default().into(), LittleEndian)))
        };
        let context = left.spend(|| {
            let mut dwarf = gimli::Dwarf::load(|id| load(elf, id))?;
            supplement.map(|supplement| dwarf.load_sup(|id| load(supplement, id))).transpose()?;
            anyhow::Ok(addr2line::Context::from_dwarf(dwarf)?)
        })??;
        let taken = elf.room - left.bytes;
        left.bytes = bytes.saturating_sub(taken);
        Ok(Self { context, bytes: bytes.max(taken), left })
    }

    /// The functions at `address`, the innermost first. One without a name has an empty one. The tables may
    /// grow by `spare` bytes past what was set aside; after [`super::NoRoom`] they are of no more use.
    pub fn lines(&mut self, address: u64, spare: usize) -> Result<Vec<Line>> {
        let mut left =
            Allowance { bytes: self.left.bytes + spare, reads: self.left.reads + READS_PER_LOOK_UP };
        let found = left.spend(|| self.find(address))?;
        self.bytes += spare.saturating_sub(left.bytes);
        self.left = Allowance { bytes: left.bytes.saturating_sub(spare), ..left };
        found
    }

    /// The memory that this takes, or is expected to.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn find(&self, address: u64) -> Result<Vec<Line>> {
        // addr2line looks up the range that ends at `address + 1`.
        if address == u64::MAX {
            return Ok(Vec::new());
        }
        let mut frames = self.context.find_frames(address).skip_all_loads()?;
        let mut lines = Vec::new();
        while let Some(frame) = frames.next()? {
            if lines.len() == MAX_INLINED {
                lines.pop();
            }
            let location = frame.location.as_ref();
            lines.push(Line {
                function: frame
                    .function
                    .map(|function| demangle(name_in(function.name.0.bytes(), 0)))
                    .unwrap_or_default()
                    .into(),
                file: location
                    .and_then(|location| location.file)
                    .map(|file| Arc::from(printable(name_in(file.as_bytes(), 0)))),
                line: location.and_then(|location| location.line).unwrap_or(0),
            });
        }
        Ok(lines)
    }
}
