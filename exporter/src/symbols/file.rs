//! The names in one binary, from the best source that it has.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::debug_file::{self, DebugFile};
use crate::{
    binary::{
        Elf, FileId, Root, Source, demangle,
        dwarf::{LineTables, dwarf_bytes, has_dwarf},
        go::GoTable,
        symbols::SymbolIndex,
    },
    host::files::Binary,
    model::{Line, text::printable},
};

/// What DWARF takes once its units are parsed, as a multiple of its sections.
const DWARF_GROWTH: u64 = 3;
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
    go: Option<GoTable>,
    lines: Option<(LineTables, usize)>,
    /// Whether a debug file could add names.
    pub is_stripped: bool,
    /// Whether some part of the file could not be parsed.
    pub is_damaged: bool,
}

impl Symbols {
    /// Indexes the file's symbols and its debug file's. DWARF is loaded if it fits in `room`.
    pub fn load(binary: &Binary, elf: &Elf, debug_dirs: &[PathBuf], room: usize) -> Self {
        let mut symbols = Self { go: GoTable::read(elf), ..Self::default() };
        let has_symtab = elf.section(".symtab").is_some();
        let (path, roots) = binary.whereabouts();
        let separate = if has_symtab && has_dwarf(elf) {
            None
        } else {
            debug_file::find(elf, &path, &roots, debug_dirs)
        };
        if let Some(DebugFile { elf: found, root, path }) = separate.as_ref().filter(|_| !has_symtab)
            && let Some(id) = identity(&found.source)
        {
            let open = Some(found.source.clone());
            symbols.index(found, Names::DebugFile { root: root.clone(), path: path.clone(), id, open });
        }
        symbols.index(elf, Names::Binary);
        if !has_symtab && let Some(mini) = elf.mini_debug_info() {
            symbols.index(&mini, Names::Memory(mini.source.clone()));
        }
        let dwarf =
            separate.as_ref().map(|file| &file.elf).into_iter().chain([elf]).find(|elf| has_dwarf(elf));
        if let Some(dwarf) = dwarf
            && let bytes = dwarf_bytes(dwarf).saturating_mul(DWARF_GROWTH) as usize
            && bytes <= room
        {
            symbols.lines = LineTables::read(dwarf).ok().map(|lines| (lines, bytes));
            symbols.is_damaged |= symbols.lines.is_none();
        }
        symbols.is_stripped = !has_symtab && separate.is_none() && symbols.go.is_none();
        symbols
    }

    fn index(&mut self, elf: &Elf, names: Names) {
        match SymbolIndex::read(elf) {
            Ok(index) => self.tables.extend(index.map(|index| (index, names))),
            Err(_) => self.is_damaged = true,
        }
    }

    /// The functions at `address`, the innermost first; none if it has no name. An error means that
    /// a file is out of reach for now.
    pub fn lines(&mut self, binary: &Arc<Binary>, address: u64) -> Result<Vec<Line>> {
        let symbol = self.symbol(binary, address)?;
        let mut lines =
            self.lines.as_ref().and_then(|(lines, _)| lines.lines(address).ok()).unwrap_or_default();
        // The symbol table qualifies names that DWARF leaves bare, such as C++'s static functions.
        match (lines.last_mut(), symbol) {
            (Some(outermost), Some(symbol)) => outermost.function = symbol,
            (None, Some(symbol)) => lines.push(Line::of(symbol)),
            (_, None) => {}
        }
        lines.retain(|line| !line.function.is_empty());
        Ok(lines)
    }

    fn symbol(&mut self, binary: &Arc<Binary>, address: u64) -> Result<Option<Arc<str>>> {
        let own = || binary.open().map(|elf| elf.source).context("the file is gone");
        if let Some(go) = &self.go
            && let source = own()?
            && let Some(function) = go.function(&source, address)?
        {
            return Ok(Some(printable(&go.name(&source, &function)?).into()));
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
                    Source::file(root.open(path).ok()?).ok().filter(|source| identity(source) == Some(*id))
                };
                open.insert(roots.find_map(same).context("the debug file is gone")?).clone()
            }
        };
        let name = index.name(&source, address)?.map(|name| Arc::from(demangle(&name)));
        if self.read.len() >= MAX_READ_NAMES {
            self.read.clear();
        }
        Ok(self.read.entry(extent).or_insert(name).clone())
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
            self.go.as_ref().map_or(0, GoTable::bytes) + self.lines.as_ref().map_or(0, |(_, bytes)| *bytes);
        self.tables.iter().map(table).sum::<usize>() + self.read.capacity() * 36 + rest
    }
}

fn identity(source: &Source) -> Option<FileId> {
    match source {
        Source::File { file, .. } => Some(FileId::from(&file.metadata().ok()?)),
        Source::Memory(_) => None,
    }
}
