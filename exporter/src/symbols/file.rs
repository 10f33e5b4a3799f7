//! The names in one binary, from the best source that it has.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::debug_file::{self, DebugFile};
use crate::{
    binary::{
        Elf, FileId, NoRoom, Pages, Source, demangle,
        dwarf::{LineTables, has_dwarf},
        go::GoTable,
        symbols::SymbolIndex,
    },
    files::Root,
    host::files::Binary,
    model::{Line, text::printable},
};

const MAX_READ_NAMES: usize = 4096;

/// Where a symbol table's names are read from.
enum Names {
    Binary,
    Memory(Source),
    DebugFile { root: Root, path: PathBuf, id: FileId, open: Option<Source> },
}

/// The symbol sources of one binary, the best first.
#[derive(Default)]
pub(super) struct Symbols {
    tables: Vec<(SymbolIndex, Names)>,
    /// The names that were read, by their symbols' extent. Frames share the text.
    read: FxHashMap<(u64, u32), Option<Arc<str>>>,
    read_bytes: usize,
    go: Option<GoTable>,
    /// Where the table's inlined calls lie, if lines are wanted.
    go_inlined_calls: Option<u64>,
    lines: Option<LineTables>,
    /// Whether a debug file could add names.
    pub is_stripped: bool,
    /// Whether some part of the file could not be parsed.
    pub is_damaged: bool,
    /// Whether there was no room for some of its symbols.
    pub is_too_large: bool,
}

impl Symbols {
    /// Indexes the file's symbols and its debug file's. They keep to the file's room. DWARF is
    /// loaded if it fits in `line_room` beside them.
    pub fn load(binary: &Binary, elf: &Elf, debug_dirs: &[PathBuf], line_room: usize) -> Self {
        let mut symbols = Self::default();
        symbols.go = symbols.or_note(GoTable::read(elf));
        let has_symtab = elf.section(".symtab").is_some();
        let (path, roots) = binary.whereabouts();
        let separate = if has_symtab && has_dwarf(elf) {
            None
        } else {
            debug_file::find(elf, &path, &roots, debug_dirs)
        };
        if let Some(DebugFile { elf: found, root, path }) = separate.as_ref().filter(|_| !has_symtab)
            && let Some(id) = found.source.id()
        {
            let open = Some(found.source.clone());
            symbols.index(found, Names::DebugFile { root: root.clone(), path: path.clone(), id, open });
        }
        symbols.index(elf, Names::Binary);
        if !has_symtab && let Some(mini) = symbols.or_note(symbols.beside(elf, elf.room).mini_debug_info()) {
            symbols.index(&mini, Names::Memory(mini.source.clone()));
        }
        let mut with_paths =
            separate.as_ref().map(|file| (&file.elf, &file.path)).into_iter().chain([(elf, &path)]);
        let read = |(dwarf, path): (&Elf, &PathBuf)| {
            let roots: Vec<_> = separate.iter().map(|file| file.root.clone()).chain(roots).collect();
            let supplement = debug_file::supplement(dwarf, path, &roots, debug_dirs);
            LineTables::read(&symbols.beside(dwarf, line_room), supplement.as_ref())
        };
        match with_paths.find(|(elf, _)| has_dwarf(elf)).map(read) {
            Some(Err(error)) => symbols.is_damaged |= !error.is::<NoRoom>(),
            lines => symbols.lines = lines.and_then(Result::ok),
        }
        symbols.go_inlined_calls =
            symbols.go.as_ref().filter(|_| line_room > 0).and_then(|go| go.find_inlined_calls(elf));
        symbols.is_stripped = !has_symtab && separate.is_none() && symbols.go.is_none();
        symbols
    }

    fn index(&mut self, elf: &Elf, names: Names) {
        let index = self.or_note(SymbolIndex::read(&self.beside(elf, elf.room)));
        self.tables.extend(index.map(|index| (index, names)));
    }

    /// The file, with what is loaded so far taken off `room`.
    fn beside(&self, elf: &Elf, room: usize) -> Elf {
        elf.within(room.saturating_sub(self.bytes()))
    }

    fn or_note<T>(&mut self, read: Result<Option<T>>) -> Option<T> {
        read.unwrap_or_else(|error| {
            *if error.is::<NoRoom>() { &mut self.is_too_large } else { &mut self.is_damaged } = true;
            None
        })
    }

    /// Gives up the line tables, and says how many bytes that frees.
    pub fn shed_lines(&mut self) -> usize {
        self.lines.take().map_or(0, |lines| lines.bytes())
    }

    /// The functions at `address`, the innermost first; none if it has no name. An error means that
    /// a file is out of reach for now. The line tables may grow by `spare` bytes.
    pub fn lines(
        &mut self,
        binary: &Arc<Binary>,
        pages: &Pages,
        address: u64,
        spare: usize,
    ) -> Result<Vec<Line>> {
        let symbol = self.symbol(binary, pages, address)?;
        let found = self.lines.as_mut().map_or(Ok(Vec::new()), |tables| tables.lines(address, spare));
        self.lines.take_if(|_| found.as_ref().is_err_and(|error| error.is::<NoRoom>()));
        let mut lines = found.unwrap_or_default();
        if let (Some(go), Some(calls), true) = (&self.go, self.go_inlined_calls, lines.is_empty()) {
            let read = |elf: &Elf| {
                go.function(&elf.source, address)?
                    .map_or(Ok(Vec::new()), |own| go.lines(elf, &own, calls, address))
            };
            lines = binary.paged(pages, read).and_then(Result::ok).unwrap_or_default();
        }
        // The symbol table qualifies names that DWARF leaves bare, such as C++'s static functions.
        match (lines.last_mut(), symbol) {
            (Some(outermost), Some(symbol)) => outermost.function = symbol,
            (None, Some(symbol)) => lines.push(Line::of(symbol)),
            (_, None) => {}
        }
        lines.retain(|line| !line.function.is_empty());
        Ok(lines)
    }

    fn symbol(&mut self, binary: &Arc<Binary>, pages: &Pages, address: u64) -> Result<Option<Arc<str>>> {
        let own = || binary.open().map(|elf| elf.source).context("the file is gone");
        if let Some(go) = &self.go
            && let Some(extent) = go.extent(address)
        {
            if let Some(name) = self.read.get(&extent) {
                return Ok(name.clone());
            }
            let read = |Elf { source, .. }: &Elf| {
                go.function(source, address)?.map(|own| go.name(source, &own)).transpose()
            };
            let name = binary.paged(pages, read).context("the file is gone")??;
            return Ok(self.keep_name(extent, name.map(|name| printable(&name).into())));
        }
        let mut tables = self.tables.iter_mut();
        let Some((extent, index, names)) =
            tables.find_map(|(index, names)| Some((index.extent(address)?, index, names)))
        else {
            return Ok(None);
        };
        if let Some(name) = self.read.get(&extent) {
            return Ok(name.clone());
        }
        let source = match names {
            Names::Binary => own()?,
            Names::Memory(source) | Names::DebugFile { open: Some(source), .. } => source.clone(),
            Names::DebugFile { root, path, id, open } => {
                let mut roots = [root.clone()].into_iter().chain(binary.whereabouts().1);
                let same = |root: Root| {
                    Some(Source::file(root.open(path).ok()?)).filter(|source| source.id() == Some(*id))
                };
                open.insert(roots.find_map(same).context("the debug file is gone")?).clone()
            }
        };
        let name = index.name(&source, address)?.map(|name| Arc::from(demangle(&name)));
        Ok(self.keep_name(extent, name))
    }

    fn keep_name(&mut self, extent: (u64, u32), name: Option<Arc<str>>) -> Option<Arc<str>> {
        if self.read.len() >= MAX_READ_NAMES {
            self.read.clear();
            self.read_bytes = 0;
        }
        self.read_bytes += name.as_deref().map_or(0, str::len);
        self.read.entry(extent).or_insert(name).clone()
    }

    /// Closes the debug file.
    pub fn close(&mut self) {
        for (_, names) in &mut self.tables {
            if let Names::DebugFile { open, .. } = names {
                *open = None;
            }
        }
    }

    pub fn bytes(&self) -> usize {
        let table = |(index, names): &(SymbolIndex, Names)| match names {
            Names::Memory(source) => index.bytes() + source.size() as usize,
            _ => index.bytes(),
        };
        let rest =
            self.go.as_ref().map_or(0, GoTable::bytes) + self.lines.as_ref().map_or(0, LineTables::bytes);
        self.tables.iter().map(table).sum::<usize>() + self.read.capacity() * 36 + self.read_bytes + rest
    }
}
