//! Perf maps: the `/tmp/perf-PID.map` in which a JIT names its code, one `START SIZE name` a line.

use std::{
    collections::BTreeMap,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::Arc,
};

use crate::{binary::Root, host::Host, model::text::printable};

/// No more of a file is read, and no more at a time.
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_READ_BYTES: u64 = 16 << 20;
const PIECE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 512;
const ENTRY_BYTES: usize = 96;

/// One process's map, as far as it has been read.
pub(super) struct PerfMap {
    root: Root,
    /// The file is named by the PID that the process has in its own namespace.
    path: PathBuf,
    inode: u64,
    read_to: u64,
    /// The end and name of each function, by its start.
    functions: BTreeMap<u64, (u64, Arc<str>)>,
    bytes: usize,
}

impl PerfMap {
    pub fn of_process(host: &Host, pid: u32) -> Self {
        let path = format!("/tmp/perf-{}.map", host.status_field(pid, "NSpid:").unwrap_or(pid)).into();
        Self { root: host.root_of(pid), path, inode: 0, read_to: 0, functions: BTreeMap::new(), bytes: 0 }
    }

    /// Reads what the file has gained, keeping to `most_bytes`. Returns how many names were given up.
    pub fn follow(&mut self, most_bytes: usize) -> u64 {
        let Ok(file) = self.root.open(&self.path) else { return 0 };
        let Ok(metadata) = file.metadata() else { return 0 };
        if metadata.ino() != self.inode || metadata.len() < self.read_to {
            (self.inode, self.read_to, self.bytes) = (metadata.ino(), 0, 0);
            self.functions.clear();
        }
        let end = metadata.len().min(MAX_FILE_BYTES).min(self.read_to + MAX_READ_BYTES);
        let mut given_up = 0;
        while self.read_to < end {
            let mut piece = vec![0; PIECE_BYTES.min((end - self.read_to) as usize)];
            let read = file.read_at(&mut piece, self.read_to).unwrap_or(0);
            // The last line may still be being written; one that fills a piece is no line.
            let whole = piece[..read].iter().rposition(|&byte| byte == b'\n').map(|last| last + 1);
            let Some(whole) = whole.or((read == PIECE_BYTES).then_some(read)) else { break };
            given_up += self.add_lines(&piece[..whole], most_bytes);
            self.read_to += whole as u64;
            given_up += u64::from(self.read_to + PIECE_BYTES as u64 > MAX_FILE_BYTES);
        }
        given_up
    }

    pub fn was_found(&self) -> bool {
        self.inode != 0
    }

    pub fn name(&self, address: u64) -> Option<&Arc<str>> {
        self.functions
            .range(..=address)
            .next_back()
            .filter(|(_, (end, _))| address < *end)
            .map(|(_, (_, name))| name)
    }

    pub fn bytes(&self) -> usize {
        self.bytes + 256
    }

    fn add_lines(&mut self, text: &[u8], most_bytes: usize) -> u64 {
        let mut given_up = 0;
        for (start, end, name) in text.split(|&byte| byte == b'\n').filter_map(parse) {
            // Code that is freed gives its place to new code.
            while let Some((&old, (old_end, old_name))) = self.functions.range(..end).next_back()
                && *old_end > start
            {
                self.bytes -= ENTRY_BYTES + old_name.len();
                self.functions.remove(&old);
            }
            if self.bytes + ENTRY_BYTES + name.len() > most_bytes {
                given_up += 1;
                continue;
            }
            self.bytes += ENTRY_BYTES + name.len();
            self.functions.insert(start, (end, name.into()));
        }
        given_up
    }
}

fn parse(line: &[u8]) -> Option<(u64, u64, String)> {
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut hex =
        || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, size) = (hex()?, hex().filter(|&size| size > 0)?);
    let name = fields.next()?.trim_ascii();
    let name = Some(printable(&name[..name.len().min(MAX_NAME_BYTES)])).filter(|name| !name.is_empty())?;
    Some((start, start.checked_add(size)?, name))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn both_spellings_are_read_and_new_code_replaces_old() {
        let mut map = PerfMap::of_process(&Host::own(), 1);
        map.add_lines(
            b"1000 100 JS:*old a.js:1\n0x2000 0x10 void Shop.pay()\r\nnonsense\n1080 10 new\n",
            1 << 20,
        );
        let names = [0x1000, 0x1080, 0x200f, 0x2010].map(|address| map.name(address).map(|name| &**name));
        assert_eq!(names, [None, Some("new"), Some("void Shop.pay()"), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_gives_printable_names_without_overlap_within_the_bound(
            lines in vec(prop_oneof!["(0x)?[0-9a-f]{1,3} [0-9a-f]{1,2} .{0,20}", "f{15,17} [0-9a-f]{1,17} a", ".{0,30}"], 0..40),
            noise in vec(any::<u8>(), 0..20),
        ) {
            let mut map = PerfMap::of_process(&Host::own(), u32::MAX);
            map.add_lines(&[lines.join("\n").as_bytes(), &noise].concat(), 2000);
            prop_assert!(map.bytes <= 2000);
            let mut last_end = 0;
            for (start, (end, name)) in &map.functions {
                prop_assert!(last_end <= *start && !name.contains(char::is_control));
                last_end = *end;
            }
        }
    }
}
