//! The DWARF that leads from an address to its lines.

use std::sync::Arc;

use anyhow::Result;
use gimli::{EndianArcSlice, LittleEndian, SectionId};

use super::{Elf, demangle};
use crate::model::{Line, text::printable};

const MAX_INLINED: usize = 32;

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

/// The memory that [`LineTables::read`] would load.
pub fn dwarf_bytes(elf: &Elf) -> u64 {
    let sections = LINE_SECTIONS.iter().filter_map(|id| elf.section(id.name()));
    sections.fold(0, |sum: u64, section| sum.saturating_add(elf.section_size(section).unwrap_or(0)))
}

/// Reads the DWARF of a linked file into memory, without locations and macros.
fn load_dwarf(elf: &Elf) -> Result<gimli::Dwarf<Reader>> {
    gimli::Dwarf::load(|id| {
        let section = elf.section(id.name()).filter(|_| LINE_SECTIONS.contains(&id));
        let data = section.map(|section| elf.section_data(section)).transpose()?;
        Ok(Reader::new(data.unwrap_or_default().into(), LittleEndian))
    })
}

/// Inlined functions, files and lines by address.
pub struct LineTables(addr2line::Context<Reader>);

impl LineTables {
    /// Loads the file's DWARF.
    pub fn read(elf: &Elf) -> Result<Self> {
        Ok(Self(addr2line::Context::from_dwarf(load_dwarf(elf)?)?))
    }

    /// The functions at `address`, the innermost first. One without a name has an empty one.
    pub fn lines(&self, address: u64) -> Result<Vec<Line>> {
        let mut frames = self.0.find_frames(address).skip_all_loads()?;
        let mut lines = Vec::new();
        while let Some(frame) = frames.next()? {
            if lines.len() == MAX_INLINED {
                lines.pop();
            }
            let location = frame.location.as_ref();
            lines.push(Line {
                function: frame
                    .function
                    .map(|function| demangle(function.name.bytes()))
                    .unwrap_or_default()
                    .into(),
                file: location
                    .and_then(|location| location.file)
                    .map(|file| Arc::from(printable(file.as_bytes()))),
                line: location.and_then(|location| location.line).unwrap_or(0),
            });
        }
        Ok(lines)
    }
}
