//! The instructions that follow the calls of a function, in its own file or in one that imports it.

use std::collections::BTreeSet;

use anyhow::Result;
use pilotlight_bpf::probe::{Departure, UserSite};

use crate::{
    arch::{self, Code, Flow, PLT_ENTRY_BYTES, Transfer, pointer_slot},
    binary::{
        Elf,
        relocations::{relocations, symbol_table},
        unwind::Extents,
    },
    symbols::Symbols,
};

/// Larger files are not searched. Their places are learnt from the first calls.
const MAX_SEARCHED_BYTES: u64 = 64 << 20;
const MAX_PLACES: usize = 64;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// About the most memory that a byte of code takes once it is decoded.
pub const DECODED_BYTES: u64 = 32;
const STUB_SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// The ways into some functions from one file.
#[derive(Default)]
pub struct Ways {
    /// Their entries, and the stubs that lead to them.
    addresses: BTreeSet<u64>,
    /// The pointers that the loader sets to them.
    slots: BTreeSet<u64>,
}

impl Ways {
    /// Into the functions at `entries` of the file, and those that it links to by these names.
    pub fn find(elf: &Elf, entries: impl IntoIterator<Item = u64>, names: &BTreeSet<String>) -> Result<Self> {
        let mut ways = Self { addresses: entries.into_iter().collect(), slots: BTreeSet::new() };
        let linked =
            if elf.section(".dynsym").is_some() { symbol_table(elf, ".dynsym")? } else { Vec::new() };
        if !linked.iter().any(|symbol| names.contains(&symbol.name)) {
            return Ok(ways);
        }
        let slots = relocations(elf, ".plt")?.into_iter().chain(relocations(elf, ".dyn")?);
        let is_wanted = |index: usize| linked.get(index).is_some_and(|symbol| names.contains(&symbol.name));
        ways.slots = slots.filter(|slot| is_wanted(slot.symbol)).map(|slot| slot.offset).collect();
        for section in STUB_SECTIONS.iter().filter_map(|name| elf.section(name)) {
            let (stubs, step) = (elf.section_data(section)?, PLT_ENTRY_BYTES as usize / 2);
            let leads_there = |&at: &usize| {
                let stub = &stubs[at..stubs.len().min(at + 2 * step)];
                pointer_slot(section.address.wrapping_add(at as u64), stub)
                    .is_some_and(|slot| ways.slots.contains(&slot))
            };
            let found: Vec<_> = (0..stubs.len()).step_by(step).filter(leads_there).collect();
            ways.addresses.extend(found.into_iter().map(|at| section.address.wrapping_add(at as u64)));
        }
        Ok(ways)
    }

    /// Whether a function calls or jumps to any of them.
    pub fn are_used_by(&self, elf: &Elf, code: &Code) -> bool {
        code.instructions().iter().any(|instruction| {
            let bytes = || elf.read_at(instruction.address, instruction.length.into()).unwrap_or_default();
            instruction.flow != Flow::Next
                && arch::transfers(instruction.address, &bytes()).any(|transfer| self.takes(&transfer))
        })
    }

    fn takes(&self, transfer: &Transfer) -> bool {
        if transfer.is_through_slot { &self.slots } else { &self.addresses }.contains(&transfer.target)
    }

    /// The bytes of the file that look like a call or a jump into them.
    fn search(&self, elf: &Elf) -> Result<Vec<Transfer>> {
        let (text, mut found) =
            (elf.section(".text").filter(|text| text.size <= MAX_SEARCHED_BYTES), Vec::new());
        let Some(text) = text.filter(|_| !self.addresses.is_empty() || !self.slots.is_empty()) else {
            return Ok(found);
        };
        let (mut address, mut bytes) = (text.address, Vec::new());
        for piece in elf.source.pieces(text.offset, text.size, 1) {
            let done = bytes.len().saturating_sub(arch::MAX_INSTRUCTION_BYTES);
            address = address.wrapping_add(bytes.drain(..done).len() as u64);
            bytes.extend(piece?);
            found.extend(
                arch::transfers(address, &bytes)
                    .filter(|transfer| self.takes(transfer))
                    .take(MAX_PLACES - found.len()),
            );
        }
        Ok(found)
    }
}

/// The places of a function's own file. `names` gets those by which other files reach the function: its own, and
/// those of the functions that end in a jump to it.
pub fn in_own_file(elf: &Elf, entries: &[u64], names: &mut BTreeSet<String>) -> Result<Vec<UserSite>> {
    let names_of = |entries: &[u64]| -> Result<BTreeSet<String>> {
        Ok(elf
            .select(|symbol| entries.contains(&symbol.address))?
            .into_iter()
            .map(|symbol| symbol.name)
            .collect())
    };
    let (mut extents, mut entries) = (Extents::of(elf), entries.to_vec());
    let jumps = Ways::find(elf, entries.clone(), &names_of(&entries)?)?
        .search(elf)?
        .into_iter()
        .filter(|transfer| !transfer.is_call);
    entries.extend(jumps.filter_map(|jump| Some(extents.around(elf, jump.end.checked_sub(1)?)?.start)));
    *names = names_of(&entries)?;
    places(elf, &Ways::find(elf, entries, names)?)
}

/// The places of a file that links to functions by these names.
pub fn in_importer(elf: &Elf, names: &BTreeSet<String>) -> Result<Vec<UserSite>> {
    places(elf, &Ways::find(elf, [], names)?)
}

fn places(elf: &Elf, ways: &Ways) -> Result<Vec<UserSite>> {
    let ends: BTreeSet<_> =
        ways.search(elf)?.into_iter().filter(|transfer| transfer.is_call).map(|call| call.end).collect();
    let mut extents = None;
    Ok(ends
        .into_iter()
        .filter_map(|end| return_site(elf, extents.get_or_insert_with(|| Extents::of(elf)), end))
        .collect())
}

/// The site at `address`, if an instruction begins there that follows a call and can carry a uprobe. A return
/// address is the process's to forge, and a breakpoint inside an instruction would harm all who run the file.
pub fn return_site(elf: &Elf, extents: &mut Extents, address: u64) -> Option<UserSite> {
    let function = extents
        .around(elf, address.checked_sub(1)?)
        .filter(|function| function.end - function.start <= MAX_FUNCTION_BYTES)?;
    elf.require_room((function.end - function.start) * DECODED_BYTES, "callers").ok()?;
    let code =
        Code::decode(&[(function.start, elf.read_at(function.start, function.end - function.start).ok()?)])
            .ok()?;
    code.instructions().iter().find(|call| call.end() == address && matches!(call.flow, Flow::Call(_)))?;
    let offset = elf.offset_of_code(code.at(address).filter(|instruction| instruction.probeable)?.address)?;
    Some(UserSite { offset, departure: Some(Departure::Returned), ..UserSite::default() })
}
