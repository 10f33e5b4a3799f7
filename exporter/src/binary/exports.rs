//! What a file offers to the dynamic linker. `strip` leaves that, and finding one symbol takes a few small reads.

use std::ops::Range;

use object::{LittleEndian as LE, elf, pod::from_bytes};

use super::{Elf, source::number};

/// Linkers make chains of a few symbols.
const MAX_CHAIN: u64 = 256;

impl Elf {
    /// The addresses of the function or variable that the file exports under that name.
    pub fn export(&self, name: &str) -> Option<Range<u64>> {
        let (table, symbols) = (self.section(".gnu.hash")?, self.section(".dynsym")?);
        let names = self.sections.get(symbols.link as usize)?;
        let entry =
            |index: u64| number::<4>(&self.source.read(table.offset.checked_add(4 * index)?, 4).ok()?, 0);
        let (buckets, first_symbol, filter_words) = (entry(0)?, entry(1)?, entry(2)?);
        let (hash, buckets_at) = (u64::from(elf::gnu_hash(name.as_bytes())), 4 + 2 * filter_words);
        let start = entry(buckets_at + hash.checked_rem(buckets)?)?;
        for index in start..start + MAX_CHAIN {
            let chained = entry(buckets_at + buckets + index.checked_sub(first_symbol)?)?;
            if chained | 1 == hash | 1 {
                let size = size_of::<elf::Sym64<LE>>() as u64;
                let bytes = self.source.read(symbols.offset.checked_add(index * size)?, size).ok()?;
                let symbol: &elf::Sym64<LE> = from_bytes(&bytes).ok()?.0;
                let own =
                    self.source.read_name(names.offset.checked_add(symbol.st_name.get(LE).into())?).ok()?;
                if own == name.as_bytes() && symbol.st_shndx.get(LE) != elf::SHN_UNDEF {
                    let address = symbol.st_value.get(LE);
                    return Some(address..address.checked_add(symbol.st_size.get(LE))?);
                }
            }
            if chained & 1 == 1 {
                break;
            }
        }
        None
    }

    /// The 32-bit number that an exported variable starts with.
    pub fn exported_number(&self, name: &str) -> Option<u32> {
        let address = self.export(name)?.start;
        Some(number::<4>(&self.read_at(address, 4).ok()?, 0)? as u32)
    }

    /// The version that follows `prefix` in one of the file's constant strings.
    pub fn version_after(&self, prefix: &str) -> Option<String> {
        const PIECE: u64 = 60 << 10;
        const MOST: u64 = 32 << 20;
        let section = self.section(".rodata")?;
        let finder = memchr::memmem::Finder::new(prefix);
        (0..section.size.min(MOST)).step_by(PIECE as usize).find_map(|start| {
            let piece = self.source.read_up_to(section.offset.checked_add(start)?, PIECE + 64).ok()?;
            finder.find_iter(&piece).filter(|&at| at < PIECE as usize).find_map(|at| {
                let version = piece[at + prefix.len()..].iter().take(16).map(|&byte| char::from(byte));
                Some(version.take_while(|own| own.is_ascii_digit() || *own == '.').collect::<String>())
                    .filter(|version| !version.is_empty())
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn every_export_of_the_c_library_is_where_binutils_sees_it() {
        let output = |program, arguments: &[&str]| {
            String::from_utf8(Command::new(program).args(arguments).output().unwrap().stdout).unwrap()
        };
        let path = output("cc", &["-print-file-name=libc.so.6"]);
        let (elf, listing) = (Elf::open(path.trim().as_ref()).unwrap(), output("nm", &["-D", path.trim()]));
        let symbols: Vec<_> = listing
            .lines()
            .filter_map(|line| line[19..].split_once('@').map(|(name, _)| (name, &line[..16])))
            .collect();
        assert!(symbols.len() > 1000);
        // A name may have several versions.
        for (name, _) in &symbols {
            let address = elf.export(name).map_or(" ".repeat(16), |range| format!("{:016x}", range.start));
            assert!(symbols.contains(&(name, &address)), "{name} at {address}");
        }
        assert_eq!(elf.export("no_such_function"), None);
    }
}
