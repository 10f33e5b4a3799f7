//! A function of a program or a library.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{
    Search,
    dwarf::DebugInfo,
    function::{Part, ProgramFile, TimedFunction},
    resolve,
};
use crate::{
    arch::{PLT_ENTRY_BYTES, pointer_slot},
    binary::{
        Elf, demangle,
        relocations::{Relocation, relocations, symbol_table},
    },
    collect::{breakpoints::copies_its_code, probes::roots::Roots},
    files::Located,
    symbols::{Symbol, Symbols, measure},
};

const MAX_FUNCTION_BYTES: u64 = 1 << 20;

pub fn find(path: &Path, name: &str, search: &Search<'_>) -> Result<TimedFunction> {
    let (located, elf, resolved) = open(path, search).with_context(|| {
        format!(
            "cannot read {}; TARGET is kernel, module:NAME, or the name or path of a program or library",
            path.display()
        )
    })?;
    ensure!(!elf.relocatable, "{} is not a program; name a loaded module as module:NAME", path.display());
    let debug = search.debug_file(&elf, &resolved, &[])?;
    let symbols: Vec<_> = [&elf].into_iter().chain(&debug).cloned().collect();
    let debug = debug.and_then(|elf| DebugInfo::linked(elf, 0));
    let Some(parts) = resolve::parts(&symbols, name)? else {
        return Err(resolve::missing(&symbols, name, &path.display().to_string(), debug.as_ref())?);
    };
    let read = |symbol: Symbol| {
        let bytes = elf.read_at(symbol.address, symbol.size.min(MAX_FUNCTION_BYTES));
        Ok(Part {
            bytes: bytes.context("the file holds no code; give a debug file with --debuginfo")?,
            symbol,
        })
    };
    let mut function =
        TimedFunction::decode(measure(&elf, &symbols, parts)?.into_iter().map(read).collect::<Result<_>>()?)?;
    let slots = slot_names(&elf, &symbols).unwrap_or_else(|error| {
        function.warnings.push(format!("calls to other files have no names: {error:#}"));
        BTreeMap::new()
    });
    let names = symbols.names_at(&function.targets())?;
    let through_stub = |stub| slots.get(&pointer_slot(stub, &elf.read_at(stub, PLT_ENTRY_BYTES).ok()?)?);
    function.name_callees(|call, bytes, target| match target {
        None => slots.get(&pointer_slot(call.address, bytes)?).cloned(),
        Some(target) => names.get(&target).or_else(|| through_stub(target)).cloned(),
    });
    if let Some(debug) = debug.filter(|_| !search.blocks_only) {
        function.read_lines(&debug);
    }
    function.file = Some(ProgramFile { located, copies_its_code: copies_its_code(&elf, &symbols), elf });
    Ok(function)
}

/// The file and its real path. A name alone that is no file here is searched for, as a probe's `binary` is.
fn open(path: &Path, search: &Search<'_>) -> Result<(Located, Elf, PathBuf)> {
    let is_name = path.components().count() == 1 && !path.is_file();
    // Opened by its plain path, so that `/proc/PID/exe` and `/proc/PID/root/...` work.
    let found = is_name.then(|| Roots::new(search.host).nearest(path, search.pid)).flatten();
    let (located, path) = found.map_or_else(
        || Located::follow(path).map(|located| (located, path.into())),
        |found| Ok((found.located, found.path)),
    )?;
    let elf = Elf::from_file(located.open()?)?;
    Ok((located, elf, path.canonicalize().unwrap_or(path)))
}

/// By its address, the function that the loader puts in each pointer.
fn slot_names(elf: &Elf, symbols: &impl Symbols) -> Result<BTreeMap<u64, String>> {
    if elf.section(".dynsym").is_none() {
        return Ok(BTreeMap::new());
    }
    let imported = symbol_table(elf, ".dynsym")?;
    let slots = [relocations(elf, ".plt")?, relocations(elf, ".dyn")?].concat();
    // A relocation without a symbol gives an address in the file itself.
    let own = slots.iter().filter(|slot| slot.symbol == 0).map(|slot| slot.addend as u64);
    let own = symbols.names_at(&BTreeSet::from_iter(own))?;
    let name = |slot: &Relocation| match slot.symbol {
        0 => own.get(&(slot.addend as u64)).cloned(),
        index => imported.get(index).map(|symbol| demangle(symbol.name.as_bytes())),
    };
    Ok(slots.iter().filter_map(|slot| Some((slot.offset, name(slot)?))).collect())
}
