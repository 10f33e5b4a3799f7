//! A kernel module's file, whose sections get their addresses only when it is loaded.

use std::{
    collections::HashMap,
    io::{BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};

use crate::{
    arch,
    binary::{
        Elf, Section, Source,
        relocations::{Relocation, TableSymbol, relocations, symbol_table},
        unpack_xz,
    },
    files::{Opened, Root},
    symbols::Symbols,
};

const MAX_MODULE_BYTES: u64 = 1 << 30;

/// The path of a module's file, from `modules.dep`.
pub fn locate(root: &Root, release: &str, module: &str) -> Result<String> {
    let folder = format!("/lib/modules/{release}");
    let is_module = |path: &&str| {
        let name = path.rsplit('/').next().and_then(|file| file.split_once(".ko"));
        name.is_some_and(|(name, _)| name.replace('-', "_") == module)
    };
    let index = format!("{folder}/modules.dep");
    let list = root.open(index.as_ref()).and_then(std::io::read_to_string);
    let list = list.with_context(|| format!("cannot read {index}"))?;
    let path = list.lines().filter_map(|line| line.split(':').next()).find(is_module);
    Ok(format!("{folder}/{}", path.with_context(|| format!("{index} does not list it"))?))
}

/// Opens a module's file if it is of this build, unpacking it if need be.
pub fn open(root: &Root, path: &Path, build_id: &str) -> Result<Elf> {
    let elf = root.open(path).map_err(Into::into).and_then(|file| unpack(file, path));
    let elf = elf.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(elf.build_id == build_id, "{} is from another build", path.display());
    Ok(elf)
}

fn unpack(file: Opened, path: &Path) -> Result<Elf> {
    let mut bytes = Vec::new();
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => bytes = unpack_xz(BufReader::new(file), MAX_MODULE_BYTES as usize)?,
        Some("gz") => {
            flate2::read::GzDecoder::new(file).take(MAX_MODULE_BYTES).read_to_end(&mut bytes)?;
        }
        _ => return Elf::from_file(file),
    }
    Elf::from_source(Source::Memory(bytes.into()))
}

/// A module's file, with its code at the addresses where the running kernel has it.
pub struct RelocatedModule {
    pub elf: Elf,
    /// By section.
    bases: Vec<u64>,
    /// By symbol.
    addresses: Vec<u64>,
}

impl RelocatedModule {
    /// `own` are the loaded module's functions, and `all` those that it may call.
    pub fn new(elf: Elf, own: &impl Symbols, all: &impl Symbols) -> Result<Self> {
        let table = symbol_table(&elf, ".symtab")?;
        let mut loaded: HashMap<String, Option<u64>> = HashMap::new();
        own.each(&mut |symbol| {
            loaded
                .entry(symbol.name.to_owned())
                .and_modify(|twice| *twice = None)
                .or_insert(Some(symbol.address));
        })?;
        // DWARF's offsets count from 0. Any other section that is not loaded gets addresses of its own.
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
        all.each(&mut |symbol| {
            if let Some(address) = imported.get_mut(symbol.name) {
                *address = symbol.address;
            }
        })?;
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
            let bytes = data.get_mut(offset as usize..).unwrap_or_default();
            arch::relocate(kind, value, base.wrapping_add(offset), bytes)
                .context("a relocation lies outside its section")?;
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
