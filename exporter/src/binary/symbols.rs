//! Function symbols: from `.symtab`, `.dynsym`, MiniDebugInfo and `.gopclntab`.

use anyhow::{Context, Result, anyhow, ensure};
use object::{LittleEndian as LE, elf, pod::slice_from_all_bytes};

use super::{Elf, Section, Source, go::GoTable, unpack_xz};

/// Unpacking more would take seconds.
const MAX_MINI_DEBUG_ROOM: usize = 192 << 20;
/// Chromium has half as many.
const MAX_SYMBOLS: usize = 2 << 20;
const TABLES: [&str; 2] = [".symtab", ".dynsym"];

/// A function symbol.
#[derive(Clone, Copy, Debug)]
pub struct Function<'a> {
    /// As it stands in the file; see [`super::demangle`].
    pub name: &'a [u8],
    pub address: u64,
    pub size: u64,
    /// An `STT_GNU_IFUNC`: the code picks the implementation, and is not itself called.
    pub indirect: bool,
}

impl Elf {
    /// Visits every function of every symbol source in the file. One may be visited twice.
    pub fn functions(&self, visit: &mut dyn FnMut(Function<'_>)) -> Result<()> {
        for table in TABLES.iter().filter_map(|name| self.section(name)) {
            let strings = self.names_of(table)?;
            self.source.name_table(strings.offset, strings.size, self.room / 2, |names| {
                self.each_symbol(table, true, |symbol| {
                    if let Some(name) = names.at(symbol.st_name.get(LE).into()) {
                        let (address, size) = (symbol.st_value.get(LE), symbol.st_size.get(LE));
                        visit(Function {
                            name,
                            address,
                            size,
                            indirect: symbol.st_type() == elf::STT_GNU_IFUNC,
                        });
                    }
                    Ok(())
                })
            })?;
        }
        if self.section(".symtab").is_none() {
            if let Ok(Some(mini)) = self.mini_debug_info() {
                mini.functions(visit)?;
            }
            if let Some(go) = GoTable::read(self)? {
                go.functions(self, visit)?;
            }
        }
        Ok(())
    }

    /// The compressed ELF file in `.gnu_debugdata`, which holds the symbols that `.dynsym` lacks.
    pub fn mini_debug_info(&self) -> Result<Option<Elf>> {
        let Some(section) = self.section(".gnu_debugdata") else { return Ok(None) };
        let room = self.room.min(MAX_MINI_DEBUG_ROOM);
        let packed = self.within(room).section_data(section)?;
        let mini = Elf::from_source(Source::Memory(unpack_xz(&*packed, room - packed.len())?.into()))?;
        let mini = mini.within(self.room - mini.source.size() as usize);
        Ok(Some(mini).filter(|mini| mini.section(".symtab").is_some()))
    }

    fn names_of(&self, table: &Section) -> Result<&Section> {
        self.sections.get(table.link as usize).context("a symbol table has no names")
    }

    fn each_symbol(
        &self,
        table: &Section,
        with_labels: bool,
        mut visit: impl FnMut(&elf::Sym64<LE>) -> Result<()>,
    ) -> Result<()> {
        let mut count = 0;
        for piece in self.source.table(table.offset, table.size, size_of::<elf::Sym64<LE>>() as u64)? {
            let piece = piece?;
            let symbols: &[elf::Sym64<LE>] =
                slice_from_all_bytes(&piece).map_err(|()| anyhow!("a symbol table is damaged"))?;
            let is_function = |symbol: &&elf::Sym64<LE>| match symbol.st_type() {
                elf::STT_FUNC | elf::STT_GNU_IFUNC => symbol.st_shndx.get(LE) != elf::SHN_UNDEF,
                // Assembly that has `.globl` and no `.type`.
                elf::STT_NOTYPE if with_labels && symbol.st_bind() != elf::STB_LOCAL => self
                    .sections
                    .get(usize::from(symbol.st_shndx.get(LE).0))
                    .is_some_and(|section| section.code_alignment > 0),
                _ => false,
            };
            symbols.iter().filter(is_function).inspect(|_| count += 1).try_for_each(&mut visit)?;
            ensure!(count <= MAX_SYMBOLS, "the file has more than {MAX_SYMBOLS} functions");
        }
        Ok(())
    }
}

/// One symbol table, sorted by address: 12 bytes a function. The names stay in the file.
#[derive(Debug)]
pub struct SymbolIndex {
    base: u64,
    names_offset: u64,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    start: u32,
    size: u32,
    name: u32,
}

impl SymbolIndex {
    /// Indexes `.symtab`, or else `.dynsym`.
    pub fn read(elf: &Elf) -> Result<Option<Self>> {
        let Some(table) = TABLES.iter().find_map(|name| elf.section(name)) else { return Ok(None) };
        let base = elf.segments.iter().map(|segment| segment.address).min().unwrap_or(0);
        let mut entries = Vec::new();
        elf.each_symbol(table, false, |symbol| {
            let start = u32::try_from(symbol.st_value.get(LE).wrapping_sub(base));
            if let (Ok(start), Ok(size)) = (start, u32::try_from(symbol.st_size.get(LE))) {
                entries.push(Entry { start, size, name: symbol.st_name.get(LE) });
            }
            Ok(elf.require_room(size_of_val(&*entries) as u64, "symbols")?)
        })?;
        entries.sort_unstable_by_key(|entry| (entry.start, entry.size));
        entries.shrink_to_fit();
        Ok(Some(Self { base, names_offset: elf.names_of(table)?.offset, entries }))
    }

    /// The start and size of the shortest symbol that covers `address`.
    pub fn extent(&self, address: u64) -> Option<(u64, u32)> {
        let entry = self.aliases(address).last()?;
        Some((self.base.wrapping_add(entry.start.into()), entry.size))
    }

    /// The name of the function that covers `address`. An address past a symbol's end has none:
    /// no name is better than the nearest wrong one.
    pub fn name(&self, source: &Source, address: u64) -> Result<Option<Vec<u8>>> {
        let read = |entry: &Entry| source.read_name(self.names_offset.saturating_add(entry.name.into()));
        let names: Vec<_> = self.aliases(address).take(8).map(read).collect::<Result<_>>()?;
        // Of `read`, `__read` and `__GI___libc_read`, people know the first.
        let plainness = |name: &Vec<u8>| (name.iter().take_while(|&&byte| byte == b'_').count(), name.len());
        Ok(names.into_iter().filter(|name| !name.is_empty()).min_by_key(plainness))
    }

    /// The memory that this takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.entries)
    }

    fn aliases(&self, address: u64) -> impl Iterator<Item = &Entry> {
        let address = address.wrapping_sub(self.base);
        let before = &self.entries[..self.entries.partition_point(|entry| u64::from(entry.start) <= address)];
        let covers = move |entry: &&Entry| address - u64::from(entry.start) < u64::from(entry.size.max(1));
        // A few labels without a size may lie inside the function.
        let start = before.iter().rev().take(16).find(covers).map(|entry| entry.start);
        before.iter().rev().take(16).filter(covers).filter(move |entry| Some(entry.start) == start)
    }
}
