//! `.gnu_debuglink`, by which a stripped file names its debug file.

use std::path::PathBuf;

use super::{
    Elf,
    source::{number, until_nul},
};

const MAX_LINK_BYTES: u64 = 4096;
const MAX_SUMMED_BYTES: u64 = 1 << 30;

impl Elf {
    /// The name of the debug file, and its [`Self::checksum`].
    pub fn debuglink(&self) -> Option<(String, u32)> {
        let section = self.section(".gnu_debuglink").filter(|link| link.size < MAX_LINK_BYTES)?;
        let link = self.section_data(section).ok()?;
        let name = until_nul(&link);
        let checksum = number::<4>(&link, (name.len() + 1).next_multiple_of(4))? as u32;
        Some((str::from_utf8(name).ok().filter(|name| !name.contains('/'))?.to_owned(), checksum))
    }

    /// The path and the build ID of the file into which `dwz` has moved the DWARF that this one shares with others.
    pub fn supplement_link(&self) -> Option<(PathBuf, String)> {
        let section = self.section(".gnu_debugaltlink").filter(|link| link.size < MAX_LINK_BYTES)?;
        let link = self.section_data(section).ok()?;
        let path = until_nul(&link);
        let build_id = link.get(path.len() + 1..)?.iter().map(|byte| format!("{byte:02x}")).collect();
        Some((str::from_utf8(path).ok()?.into(), build_id))
    }

    /// The CRC-32 of the file; `None` if it cannot be read.
    pub fn checksum(&self) -> Option<u32> {
        let mut sum = crc32fast::Hasher::new();
        for piece in self.source.pieces(0, self.source.size().min(MAX_SUMMED_BYTES), 1) {
            sum.update(&piece.ok()?);
        }
        Some(sum.finalize())
    }
}
