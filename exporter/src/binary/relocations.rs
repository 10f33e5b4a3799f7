//! Relocations, and the symbol tables that they index.

use anyhow::{Context, Result, anyhow};
use object::{
    LittleEndian as LE, elf,
    pod::{Pod, slice_from_all_bytes},
};

use super::{
    Elf, Section,
    source::{name_in, number},
};
use crate::arch::RELATIVE_RELOCATION;

/// An entry of a symbol table.
pub struct TableSymbol {
    pub name: String,
    pub value: u64,
    /// 0 if it is defined elsewhere.
    pub section: usize,
}

/// An entry of a relocation table.
#[derive(Clone, Copy)]
pub struct Relocation {
    pub offset: u64,
    pub kind: u32,
    pub symbol: usize,
    pub addend: i64,
}

fn entries<T: Pod>(elf: &Elf, section: &Section) -> Result<Vec<T>> {
    let bytes = elf.section_data(section)?;
    slice_from_all_bytes(&bytes)
        .map(<[T]>::to_vec)
        .map_err(|()| anyhow!("section {} is damaged", section.name))
}

/// All entries of a symbol table, by index.
pub fn symbol_table(elf: &Elf, name: &str) -> Result<Vec<TableSymbol>> {
    let table = elf.section(name).with_context(|| format!("the file has no {name}"))?;
    let names =
        elf.section_data(elf.sections.get(table.link as usize).context("the symbols have no names")?)?;
    let symbol = |symbol: elf::Sym64<LE>| {
        let name = name_in(&names, symbol.st_name.get(LE) as usize);
        TableSymbol {
            name: String::from_utf8_lossy(name).into_owned(),
            value: symbol.st_value.get(LE),
            section: symbol.st_shndx.get(LE).0.into(),
        }
    };
    Ok(entries(elf, table)?.into_iter().map(symbol).collect())
}

/// The pointer that lies at `address`, unless it is null. lld leaves those of a position-independent file
/// as zeros, and keeps their values in relocations alone.
pub(super) fn pointer_at(elf: &Elf, address: u64) -> Option<u64> {
    let relocated = || {
        let table = elf.section(".rela.dyn")?;
        let pieces = elf.source.table(table.offset, table.size, size_of::<elf::Rela64<LE>>() as u64).ok()?;
        pieces.map_while(Result::ok).find_map(|piece| {
            let mut entries = slice_from_all_bytes::<elf::Rela64<LE>>(&piece).ok()?.iter();
            let entry = entries.find(|entry| entry.r_offset.get(LE) == address)?;
            (entry.r_info.get(LE) == u64::from(RELATIVE_RELOCATION.0)).then(|| entry.r_addend.get(LE) as u64)
        })
    };
    number::<8>(&elf.read_at(address, 8).ok()?, 0).filter(|&value| value != 0).or_else(relocated)
}

/// The entries of the section called `.rela` and then `suffix`.
pub fn relocations(elf: &Elf, suffix: &str) -> Result<Vec<Relocation>> {
    let Some(table) = elf.section(&format!(".rela{suffix}")) else { return Ok(Vec::new()) };
    let relocation = |entry: elf::Rela64<LE>| Relocation {
        offset: entry.r_offset.get(LE),
        kind: entry.r_info.get(LE) as u32,
        symbol: (entry.r_info.get(LE) >> 32) as usize,
        addend: entry.r_addend.get(LE),
    };
    Ok(entries(elf, table)?.into_iter().map(relocation).collect())
}
