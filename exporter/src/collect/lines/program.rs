//! A function of a program or a library.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};

use super::{
    DebugSearch,
    dwarf::{DebugInfo, Positions},
    inlined,
    module_file::{relocations, symbol_table},
    subject::{Part, Subject},
    symbols::{Symbol, Symbols},
};
use crate::{
    binary::Root,
    binary::{Elf, code::Code, demangle},
};

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const PLT_ENTRY_BYTES: u64 = 16;
/// `call [rip + offset]` and `jmp [rip + offset]`.
const THROUGH_SLOT: [[u8; 2]; 2] = [[0xff, 0x15], [0xff, 0x25]];

pub fn find(path: &Path, function: &str, search: &DebugSearch) -> Result<Subject> {
    let (file, elf) = open(path).with_context(|| {
        format!(
            "cannot read {}; TARGET is kernel, module:NAME, or the path of a program or library",
            path.display()
        )
    })?;
    ensure!(!elf.relocatable, "{} is not a program; name a loaded module as module:NAME", path.display());
    let debug = search.find(&elf, &path.canonicalize().unwrap_or(path.into()), &[])?;
    let (mut symbols, mut resolvers) = (Vec::new(), Vec::new());
    for source in [&elf].into_iter().chain(&debug) {
        source.functions(&mut |found| {
            let name = String::from_utf8_lossy(found.name).into_owned();
            symbols.push(Symbol { address: found.address, name, size: found.size });
            resolvers.extend(found.indirect.then_some(found.address));
        })?;
    }
    let symbols = Symbols::new(symbols);
    let debug = debug.and_then(|elf| DebugInfo::linked(elf, 0));
    let parts = symbols.parts(function)?;
    match parts.first() {
        None => {
            let holders = debug.map(|debug| inlined::holders(&debug, function)).unwrap_or_default();
            return Err(symbols.missing(function, &path.display().to_string(), &holders));
        }
        Some(body) if resolvers.contains(&body.address) => {
            bail!(
                "{function} only picks an implementation for this CPU; name that one, as a CPU profile shows it"
            )
        }
        Some(_) => {}
    }
    let read = |symbol: Symbol| {
        let bytes = elf.read_at(symbol.address, symbol.size.min(MAX_FUNCTION_BYTES));
        Ok(Part {
            bytes: bytes.context("the file holds no code; give a debug file with --debuginfo")?,
            symbol,
        })
    };
    let mut subject = Subject::decode(own_parts(parts.into_iter().map(read).collect::<Result<_>>()?))?;
    let slots = slot_names(&elf, &symbols).unwrap_or_default();
    subject.name_callees(|call, bytes, target| match target {
        None => slots.get(&slot_used(call.address, bytes)?).cloned(),
        Some(target) => symbols
            .name_at(target)
            .or_else(|| slots.get(&slot_used(target, &elf.read_at(target, PLT_ENTRY_BYTES).ok()?)?).cloned()),
    });
    subject.positions =
        debug.filter(|_| !search.blocks_only).and_then(|debug| Positions::read(&debug, &subject.code));
    subject.file = Some((file, elf));
    Ok(subject)
}

fn open(path: &Path) -> Result<(std::fs::File, Elf)> {
    // Opened by its plain path, so that `/proc/PID/exe` and `/proc/PID/root/...` work.
    let flags = nix::fcntl::OFlag::O_PATH | nix::fcntl::OFlag::O_CLOEXEC;
    let located =
        nix::fcntl::open(path, flags, nix::sys::stat::Mode::empty()).map_err(std::io::Error::from)?;
    let file = Root::open_located(&located)?;
    Ok((file.try_clone()?, Elf::from_file(file)?))
}

/// Static functions of one name have cold parts of one name too. Keeps those that the body leads
/// to, unless there is just one, which an exception may be the only way into.
pub fn own_parts(mut parts: Vec<Part>) -> Vec<Part> {
    let Ok(body) = Code::decode(&[(parts[0].symbol.address, &parts[0].bytes)]) else { return parts };
    let targets: Vec<_> =
        body.instructions().iter().filter_map(|instruction| instruction.flow.target()).collect();
    let names: Vec<_> = parts.iter().map(|part| part.symbol.name.clone()).collect();
    parts.retain(|Part { symbol, .. }| {
        names.iter().filter(|name| **name == symbol.name).count() == 1
            || targets.iter().any(|target| target.wrapping_sub(symbol.address) < symbol.size)
    });
    parts
}

/// The address of the pointer that the first indirect call or jump in `bytes` goes through.
fn slot_used(address: u64, bytes: &[u8]) -> Option<u64> {
    let at = bytes.windows(2).position(|opcode| THROUGH_SLOT.iter().any(|known| known == opcode))?;
    let offset = i32::from_le_bytes(*bytes[at + 2..].first_chunk()?);
    (address + at as u64 + 6).checked_add_signed(offset.into())
}

/// By its address, the function that the loader puts in each pointer.
fn slot_names(elf: &Elf, symbols: &Symbols) -> Result<BTreeMap<u64, String>> {
    let dynamic = symbol_table(elf, ".dynsym")?;
    let mut names = BTreeMap::new();
    for relocation in [relocations(elf, ".plt")?, relocations(elf, ".dyn")?].concat() {
        let name = match relocation.symbol {
            0 => symbols.name_at(relocation.addend as u64),
            index => dynamic.get(index).map(|symbol| demangle(symbol.name.as_bytes())),
        };
        names.extend(name.map(|name| (relocation.offset, name)));
    }
    Ok(names)
}
