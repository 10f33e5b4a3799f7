//! A kernel module's file, whose sections get their addresses only when it is loaded.

use std::{
    collections::HashMap,
    io::{BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use object::{
    LittleEndian as LE, elf,
    pod::{Pod, slice_from_all_bytes},
};

use super::{debug_file::roots, symbols::Symbols};
use crate::binary::{Elf, Section, Source};

const MAX_MODULE_BYTES: u64 = 1 << 30;
const R_X86_64_64: u32 = 1;
const R_X86_64_PC32: u32 = 2;
const R_X86_64_PLT32: u32 = 4;
const R_X86_64_32: u32 = 10;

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
        let name =
            names.get(symbol.st_name.get(LE) as usize..).unwrap_or_default().split(|&byte| byte == 0).next();
        TableSymbol {
            name: String::from_utf8_lossy(name.unwrap_or_default()).into_owned(),
            value: symbol.st_value.get(LE),
            section: symbol.st_shndx.get(LE).0.into(),
        }
    };
    Ok(entries(elf, table)?.into_iter().map(symbol).collect())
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

/// The path of a module's file, from `modules.dep`.
pub fn locate(release: &str, module: &str) -> Option<String> {
    let folder = format!("/lib/modules/{release}");
    let is_module = |path: &&str| {
        let name = path.rsplit('/').next().and_then(|file| file.split_once(".ko"));
        name.is_some_and(|(name, _)| name.replace('-', "_") == module)
    };
    roots().iter().find_map(|root| {
        let list = std::io::read_to_string(root.open(&Path::new(&folder).join("modules.dep")).ok()?).ok()?;
        let path = list.lines().filter_map(|line| line.split(':').next()).find(is_module)?;
        Some(format!("{folder}/{path}"))
    })
}

/// Opens a module's file if it is of this build, unpacking it if need be.
pub fn open(path: &str, build_id: &str) -> Option<Elf> {
    let path = Path::new(path);
    roots()
        .iter()
        .find_map(|root| unpack(root.open(path).ok()?, path).ok().filter(|elf| elf.build_id == build_id))
}

fn unpack(file: std::fs::File, path: &Path) -> Result<Elf> {
    let mut bytes = Vec::new();
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => lzma_rs::xz_decompress(&mut BufReader::new(file), &mut bytes)?,
        Some("gz") => {
            flate2::read::GzDecoder::new(file).take(MAX_MODULE_BYTES).read_to_end(&mut bytes)?;
        }
        _ => return Elf::from_file(file),
    }
    Elf::from_source(Source::Memory(bytes.into()))
}

/// A module's file, with its code placed where the running kernel has it.
pub struct Placed {
    pub elf: Elf,
    /// By section.
    bases: Vec<u64>,
    /// By symbol.
    addresses: Vec<u64>,
}

impl Placed {
    /// `own` are the loaded module's functions, and `all` those that it may call.
    pub fn new(elf: Elf, own: &Symbols, all: &Symbols) -> Result<Self> {
        let table = symbol_table(&elf, ".symtab")?;
        let mut loaded: HashMap<&str, Option<u64>> = HashMap::new();
        for symbol in own.iter() {
            loaded.entry(&symbol.name).and_modify(|twice| *twice = None).or_insert(Some(symbol.address));
        }
        // DWARF's offsets count from 0. Any other section that is not loaded gets a place of its own.
        let apart = |(index, section): (u64, &Section)| {
            if section.name.starts_with(".debug") { 0 } else { index << 32 }
        };
        let mut bases: Vec<_> = (0..).zip(&elf.sections).map(apart).collect();
        for symbol in table.iter().filter(|symbol| symbol.section != 0) {
            if let (Some(Some(address)), Some(base)) =
                (loaded.get(symbol.name.as_str()), bases.get_mut(symbol.section))
            {
                *base = address.wrapping_sub(symbol.value);
            }
        }
        let undefined = table.iter().filter(|symbol| symbol.section == 0);
        let mut imported: HashMap<_, _> = undefined.map(|symbol| (symbol.name.as_str(), 0)).collect();
        for symbol in all.iter() {
            imported.entry(&symbol.name).and_modify(|address| *address = symbol.address);
        }
        let address = |symbol: &TableSymbol| match symbol.section {
            0 => imported[symbol.name.as_str()],
            section => bases.get(section).unwrap_or(&0).wrapping_add(symbol.value),
        };
        let addresses = table.iter().map(address).collect();
        Ok(Self { elf, bases, addresses })
    }

    /// A section's content, with the relocations that DWARF and branches use applied.
    pub fn section_data(&self, section: &Section) -> Result<Vec<u8>> {
        let index =
            self.elf.sections.iter().position(|own| own.offset == section.offset && own.name == section.name);
        let (base, mut data) = (index.map_or(0, |index| self.bases[index]), self.elf.section_data(section)?);
        for Relocation { offset, kind, symbol, addend } in relocations(&self.elf, &section.name)? {
            let value =
                self.addresses.get(symbol).context("a relocation has no symbol")?.wrapping_add_signed(addend);
            let (value, width) = match kind {
                R_X86_64_64 => (value, 8),
                R_X86_64_32 => (value, 4),
                R_X86_64_PC32 | R_X86_64_PLT32 => (value.wrapping_sub(base.wrapping_add(offset)), 4),
                _ => continue,
            };
            let slot = data.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..width));
            slot.context("a relocation lies outside its section")?
                .copy_from_slice(&value.to_le_bytes()[..width]);
        }
        Ok(data)
    }

    /// The code at an address: `length` bytes, or fewer at the end of its section.
    pub fn read_at(&self, address: u64, length: u64) -> Result<Vec<u8>> {
        let mut sections = self.elf.sections.iter().zip(&self.bases);
        let holding = sections.find(|(section, base)| address.wrapping_sub(**base) < section.size);
        let (section, base) = holding.context("the module's file has no code there")?;
        Ok(self
            .section_data(section)?
            .into_iter()
            .skip((address - base) as usize)
            .take(length as usize)
            .collect())
    }
}
