//! The USDT sites of a file, from the notes that `sys/sdt.h` leaves in it.

use anyhow::{Result, anyhow};
use object::{LittleEndian as LE, elf, read::elf::NoteIterator};

use super::{Elf, source::number};
use crate::model::text::printable;

const NOTE_TYPE: elf::NoteType = elf::NoteType(3);

/// One place at which a USDT probe fires. The compiler may have made several of one.
#[derive(Clone, Debug)]
pub struct UsdtSite {
    pub provider: String,
    pub name: String,
    pub address: u64,
    /// The address of the counter that the program tests first; 0 if there is none.
    pub semaphore: u64,
    /// Each as `SIZE@OPERAND`, in the assembler's syntax. A negative size is a signed number's.
    pub arguments: Vec<String>,
}

impl Elf {
    /// All of its sites.
    pub fn usdt_sites(&self) -> Result<Vec<UsdtSite>> {
        let Some(section) = self.section(".note.stapsdt") else { return Ok(Vec::new()) };
        self.require_room(section.size.saturating_mul(16), "USDT sites")?;
        let (bytes, mut sites) = (self.section_data(section)?, Vec::new());
        let damaged = |_| anyhow!("its USDT notes are damaged");
        let mut notes = NoteIterator::<elf::FileHeader64<LE>>::new(LE, 4, &bytes).map_err(damaged)?;
        while let Some(note) = notes.next().map_err(damaged)? {
            if note.name() == b"stapsdt" && note.n_type(LE) == NOTE_TYPE {
                sites.extend(self.usdt_site(note.desc()));
            }
        }
        Ok(sites)
    }

    fn usdt_site(&self, note: &[u8]) -> Option<UsdtSite> {
        let [address, base, semaphore] = [0, 8, 16].map(|at| number::<8>(note, at));
        // A prelinked file has moved since the notes were written.
        let moved = self
            .section(".stapsdt.base")
            .zip(base)
            .map_or(0, |(section, base)| section.address.wrapping_sub(base));
        let mut texts = note.get(24..)?.split(|&byte| byte == 0).map(printable);
        Some(UsdtSite {
            provider: texts.next()?,
            name: texts.next()?,
            address: address?.wrapping_add(moved),
            semaphore: semaphore
                .filter(|&address| address != 0)
                .map_or(0, |address| address.wrapping_add(moved)),
            arguments: crate::arch::usdt_arguments(&texts.next()?).map(str::to_owned).collect(),
        })
    }
}
