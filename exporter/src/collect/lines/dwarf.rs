//! The source line of each instruction of a function.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result};
use gimli::{AttributeValue, Dwarf, LittleEndian, Reader as _, SectionId, Unit};

use super::module_file::RelocatedModule;
use crate::{
    arch::Code,
    binary::{
        Elf,
        dwarf::{Reader, has_dwarf},
    },
    model::text::printable,
};

/// A file with DWARF, and how its addresses relate to the function's.
pub enum DebugInfo {
    /// The code lies `shift` bytes after the addresses that the file states.
    Linked {
        elf: Elf,
        shift: u64,
    },
    Module(RelocatedModule),
}

impl DebugInfo {
    pub fn linked(elf: Elf, shift: u64) -> Option<Self> {
        has_dwarf(&elf).then_some(Self::Linked { elf, shift })
    }

    pub fn module(module: RelocatedModule) -> Option<Self> {
        has_dwarf(&module.elf).then_some(Self::Module(module))
    }

    pub fn elf(&self) -> &Elf {
        match self {
            Self::Linked { elf, .. } | Self::Module(RelocatedModule { elf, .. }) => elf,
        }
    }

    pub fn shift(&self) -> u64 {
        if let Self::Linked { shift, .. } = self { *shift } else { 0 }
    }

    /// Code, if the file has it too.
    pub fn read_code(&self, address: u64, length: u64) -> Result<Vec<u8>> {
        match self {
            Self::Linked { elf, shift } => elf.read_at(address.wrapping_sub(*shift), length),
            Self::Module(module) => module.read_at(address, length),
        }
    }

    pub fn section(&self, id: SectionId) -> Result<Vec<u8>> {
        match (self.elf().section(id.name()), self) {
            (None, _) => Ok(Vec::new()),
            (Some(section), Self::Linked { elf, .. }) => elf.section_data(section),
            (Some(section), Self::Module(module)) => module.section_data(section),
        }
    }

    /// Loads the DWARF, with `units` as its `.debug_info`.
    pub fn load(&self, mut units: Vec<u8>) -> Result<Dwarf<Reader>> {
        Dwarf::load(|id| {
            let bytes = match id {
                SectionId::DebugInfo => std::mem::take(&mut units),
                SectionId::DebugLoc
                | SectionId::DebugLocLists
                | SectionId::DebugMacro
                | SectionId::DebugMacinfo => Vec::new(),
                _ => self.section(id)?,
            };
            Ok(Reader::new(bytes.into(), LittleEndian))
        })
    }

    /// The one unit that covers `address`, if the file has an index: the kernel's fill 160 MB.
    fn unit_at(&self, address: u64) -> Option<Vec<u8>> {
        let Self::Linked { elf, .. } = self else { return None };
        let units = elf.section(SectionId::DebugInfo.name()).filter(|units| !units.compressed)?;
        let index = self.section(SectionId::DebugAranges).ok()?;
        let mut headers = gimli::DebugAranges::new(&index, LittleEndian).headers();
        while let Some(header) = headers.next().ok()? {
            let mut ranges = header.entries();
            while let Some(entry) = ranges.next().ok()? {
                if entry.address() != 0 && address.wrapping_sub(entry.address()) < entry.length() {
                    let start = units.offset.checked_add(header.debug_info_offset().0 as u64)?;
                    let length = u32::from_le_bytes(*elf.source.read(start, 4).ok()?.first_chunk()?);
                    return elf.source.read(start, u64::from(length) + 4).ok();
                }
            }
        }
        None
    }
}

/// A line of a source file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub file: Arc<str>,
    pub line: u32,
}

/// The lines of one function. Code that is inlined in it has the line of the call.
#[derive(Debug, Default)]
pub struct Positions {
    /// What starts at each address; `None` for code that belongs to no line.
    rows: BTreeMap<u64, Option<Position>>,
    /// The outermost inlined calls, by the start of each of their ranges, with its end.
    inlined: BTreeMap<u64, (u64, Option<Position>)>,
    /// Where the compiler says that a statement begins, as opposed to a piece that it moved.
    statements: BTreeSet<(u64, Position)>,
}

impl Positions {
    /// Reads the lines of `code`; `None` if the file has none for it.
    pub fn read(debug: &DebugInfo, code: &Code) -> Result<Option<Self>> {
        let (shift, entry) = (debug.shift(), code.entry().wrapping_sub(debug.shift()));
        let dwarf =
            debug.load(debug.unit_at(entry).map_or_else(|| debug.section(SectionId::DebugInfo), Ok)?)?;
        let mut headers = dwarf.units();
        while let Some(header) = headers.next()? {
            let unit = dwarf.unit(header)?;
            if live_ranges(dwarf.unit_ranges(&unit)?)?.iter().any(|range| range.contains(&entry)) {
                let mut reader =
                    UnitReader { dwarf: &dwarf, unit: &unit, code, shift, files: HashMap::new() };
                let mut positions = Self::default();
                reader.inlined_calls(&mut positions)?;
                reader.rows(&mut positions)?;
                return Ok(positions.rows.values().any(Option::is_some).then_some(positions));
            }
        }
        Ok(None)
    }

    /// The line of the instruction at `address`.
    pub fn at(&self, address: u64) -> Option<&Position> {
        self.inlined_at(address).or_else(|| Some(self.rows.range(..=address).next_back()?.1))?.as_ref()
    }

    /// The lines that have a statement which begins within `addresses`.
    pub fn statements_in(&self, addresses: Range<u64>) -> BTreeSet<&Position> {
        let first = (addresses.start, Position { file: "".into(), line: 0 });
        let within = self.statements.range(first..).take_while(|(address, _)| *address < addresses.end);
        within.map(|(_, position)| position).collect()
    }

    fn inlined_at(&self, address: u64) -> Option<&Option<Position>> {
        let (_, (end, call)) = self.inlined.range(..=address).next_back()?;
        (address < *end).then_some(call)
    }
}

/// The ranges, without those of code that the linker discarded, which start at 0.
pub fn live_ranges(mut ranges: gimli::RangeIter<Reader>) -> Result<Vec<Range<u64>>> {
    let mut live = Vec::new();
    while let Some(range) = ranges.next()? {
        live.extend((range.begin != 0 && range.begin < range.end).then_some(range.begin..range.end));
    }
    Ok(live)
}

struct UnitReader<'a> {
    dwarf: &'a Dwarf<Reader>,
    unit: &'a Unit<Reader>,
    code: &'a Code,
    shift: u64,
    files: HashMap<u64, Option<Arc<str>>>,
}

impl UnitReader<'_> {
    fn inlined_calls(&mut self, out: &mut Positions) -> Result<()> {
        let (mut entries, mut outermost) = (self.unit.entries(), None);
        while let Some(entry) = entries.next_dfs()? {
            outermost = outermost.filter(|&depth| entry.depth() > depth);
            if outermost.is_some() || entry.tag() != gimli::DW_TAG_inlined_subroutine {
                continue;
            }
            outermost = Some(entry.depth());
            let number = |name| match entry.attr_value(name)? {
                AttributeValue::FileIndex(index) => Some(index),
                other => other.udata_value(),
            };
            let call = number(gimli::DW_AT_call_file).zip(number(gimli::DW_AT_call_line));
            for range in live_ranges(self.dwarf.die_ranges(self.unit, entry)?)? {
                let start = range.start.wrapping_add(self.shift);
                if self.code.contains(start) {
                    let call = call.and_then(|(file, line)| self.position(file, line));
                    out.inlined.insert(start, (range.end.wrapping_add(self.shift), call));
                }
            }
        }
        Ok(())
    }

    fn rows(&mut self, out: &mut Positions) -> Result<()> {
        let mut rows = self.unit.line_program.clone().context("the unit has no line table")?.rows();
        let mut sequence_start = None;
        while let Some((_, row)) = rows.next_row()? {
            let discarded = *sequence_start.get_or_insert(row.address()) == 0;
            let address = row.address().wrapping_add(self.shift);
            if row.end_sequence() {
                sequence_start = None;
            } else if !discarded && self.code.contains(address) {
                let position = row.line().and_then(|line| self.position(row.file_index(), line.get()));
                if row.is_stmt() {
                    let lines = position.iter().chain(out.inlined_at(address).into_iter().flatten());
                    let begun: Vec<_> = lines.map(|line| (address, line.clone())).collect();
                    out.statements.extend(begun);
                }
                out.rows.insert(address, position);
            }
        }
        Ok(())
    }

    fn position(&mut self, file: u64, line: u64) -> Option<Position> {
        if !self.files.contains_key(&file) {
            self.files.insert(file, self.path(file));
        }
        Some(Position {
            file: self.files[&file].clone()?,
            line: u32::try_from(line).ok().filter(|&line| line > 0)?,
        })
    }

    fn path(&self, file: u64) -> Option<Arc<str>> {
        let header = self.unit.line_program.as_ref()?.header();
        let file = header.file(file)?;
        let text = |value| Some(printable(&self.dwarf.attr_string(self.unit, value).ok()?.to_slice().ok()?));
        let built_in =
            self.unit.comp_dir.as_ref().map(|folder| printable(folder.bytes())).unwrap_or_default();
        let folder = file.directory(header).filter(|_| file.directory_index() != 0).and_then(text);
        let path = Path::new(&built_in).join(folder.unwrap_or_default()).join(text(file.path_name())?);
        Some(path.components().collect::<std::path::PathBuf>().to_string_lossy().into())
    }
}
