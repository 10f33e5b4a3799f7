//! Perf maps: the `/tmp/perf-PID.map` in which a JIT names its code, one `START SIZE name` a line.

use std::path::PathBuf;

use crate::{
    files::{About, Opened, Root},
    host::Host,
    model::text::printable,
};

/// No more of a file is read, and no more at a time.
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_READ_BYTES: u64 = 16 << 20;
const PIECE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 512;
/// With two numbers before the name.
const MAX_LINE_BYTES: usize = MAX_NAME_BYTES + 40;
/// The latest lines are searched one by one, so that a JIT that goes on writing costs few sorts.
const MAX_UNSORTED: usize = 256;

/// One function. Its name stays in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    start: u64,
    size: u32,
    /// Where its line starts.
    line: u32,
}

impl Entry {
    fn overlaps(&self, other: &Self) -> bool {
        self.start < other.start + u64::from(other.size) && other.start < self.start + u64::from(self.size)
    }

    fn covers(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.size.into()
    }
}

/// Functions by address. Code that is freed gives its place to new code, so a later line wins.
#[derive(Default)]
struct Index {
    /// The first `sorted` are in order of address, and do not overlap. The rest are in the file's order.
    entries: Vec<Entry>,
    sorted: usize,
}

impl Index {
    fn find(&self, address: u64) -> Option<Entry> {
        let (sorted, latest) = self.entries.split_at(self.sorted);
        let before = sorted[..sorted.partition_point(|entry| entry.start <= address)].last();
        let found = latest.iter().rev().chain(before).find(|entry| entry.covers(address))?;
        (!latest.iter().any(|later| later.line > found.line && later.overlaps(found))).then_some(*found)
    }

    /// Adds the lines that lie at `offset`, keeping to `most` entries. Returns how many were given up.
    fn add_lines(&mut self, text: &[u8], mut offset: u32, most: usize) -> u64 {
        let mut given_up = 0;
        for line in text.split(|&byte| byte == b'\n') {
            self.entries.extend(parse(line, offset).map(|(entry, _)| entry));
            offset += line.len() as u32 + 1;
            if self.entries.len() > most.max(MAX_UNSORTED) {
                given_up += self.sort(most - most / 8);
            }
        }
        given_up
    }

    /// Sorts all entries, and gives up the oldest but for `most`. Returns how many those were.
    fn sort(&mut self, most: usize) -> u64 {
        self.entries.sort_unstable_by_key(|entry| entry.start);
        self.entries.dedup_by(|next, kept| {
            let is_same_place = next.overlaps(kept);
            if is_same_place && next.line > kept.line {
                *kept = *next;
            }
            is_same_place
        });
        let excess = self.entries.len().saturating_sub(most);
        if excess > 0 {
            self.entries.select_nth_unstable_by_key(most, |entry| std::cmp::Reverse(entry.line));
            self.entries.truncate(most);
            self.entries.sort_unstable_by_key(|entry| entry.start);
        }
        self.entries.shrink_to_fit();
        self.sorted = self.entries.len();
        excess as u64
    }
}

/// One process's map, as far as it has been read.
pub(super) struct PerfMap {
    /// The process's; and for when it has ended, those that may be the same.
    roots: [Root; 3],
    /// The file is named by the PID that the process has in its own namespace.
    path: PathBuf,
    /// The file as it was last seen.
    about: Option<About>,
    open: Option<Opened>,
    read_to: u64,
    index: Index,
    /// The room that it had when it last gave up names.
    cut_at: Option<usize>,
}

impl PerfMap {
    pub fn of_process(host: &Host, pid: u32) -> Self {
        let path = format!("/tmp/perf-{}.map", host.status_field(pid, "NSpid:").unwrap_or(pid)).into();
        let roots = [host.root_of(pid), host.root_of(1), Root::own()];
        Self { roots, path, about: None, open: None, read_to: 0, index: Index::default(), cut_at: None }
    }

    /// Looks at the file, and says about how many bytes its new lines will take.
    pub fn look(&mut self) -> usize {
        let Ok(located) = self.roots[0].locate(&self.path) else { return 0 };
        if !self.is_same_file(&located.about) || located.about.size < self.read_to {
            self.forget();
        }
        self.about = Some(located.about);
        (self.end() - self.read_to).div_ceil(4) as usize
    }

    /// Reads what the file had gained, keeping to `most_bytes`. Returns how many names were given up.
    pub fn follow(&mut self, most_bytes: usize) -> u64 {
        if self.cut_at.is_some_and(|room| most_bytes > 2 * room + PIECE_BYTES) {
            self.forget();
        }
        let (end, most, mut given_up) = (self.end(), most_bytes / size_of::<Entry>(), 0);
        while self.read_to < end {
            let Some(piece) = self.read(self.read_to, PIECE_BYTES.min((end - self.read_to) as usize)) else {
                break;
            };
            // The last line may still be being written; one that fills a piece is no line.
            let whole = piece.iter().rposition(|&byte| byte == b'\n').map(|last| last + 1);
            let Some(whole) = whole.or((piece.len() == PIECE_BYTES).then_some(PIECE_BYTES)) else { break };
            given_up += self.index.add_lines(&piece[..whole], self.read_to as u32, most);
            self.read_to += whole as u64;
            given_up += u64::from(self.read_to + PIECE_BYTES as u64 > MAX_FILE_BYTES);
        }
        if self.index.entries.len() - self.index.sorted > MAX_UNSORTED {
            given_up += self.index.sort(most);
        }
        if given_up > 0 {
            self.cut_at = Some(most_bytes);
        }
        given_up
    }

    pub fn was_found(&self) -> bool {
        self.about.is_some()
    }

    pub fn find(&self, address: u64) -> Option<Entry> {
        self.index.find(address)
    }

    /// Reads a function's name. If another line lies there, the file was written anew, and is read again.
    pub fn name(&mut self, entry: Entry) -> Option<String> {
        let text = self.read(entry.line.into(), MAX_LINE_BYTES)?;
        let found = parse(text.split(|&byte| byte == b'\n').next()?, entry.line);
        let name = found.filter(|(found, _)| *found == entry).map(|(_, name)| name);
        if name.is_none() {
            self.forget();
        }
        name.map(|name| printable(&name[..name.len().min(MAX_NAME_BYTES)])).filter(|name| !name.is_empty())
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.index.entries) + 512
    }

    fn end(&self) -> u64 {
        self.about.map_or(0, |about| about.size).min(MAX_FILE_BYTES).min(self.read_to + MAX_READ_BYTES)
    }

    fn is_same_file(&self, other: &About) -> bool {
        self.about.is_some_and(|own| (own.device, own.inode) == (other.device, other.inode))
    }

    fn forget(&mut self) {
        (self.open, self.read_to, self.index, self.cut_at) = (None, 0, Index::default(), None);
    }

    fn read(&mut self, offset: u64, length: usize) -> Option<Vec<u8>> {
        if self.open.is_none() {
            let mut located = self.roots.iter().filter_map(|root| root.locate(&self.path).ok());
            self.open = located.find(|located| self.is_same_file(&located.about))?.open().ok();
        }
        self.open.as_ref()?.read_at(offset, length).ok()
    }
}

/// The entry and the name of the line that starts at `offset`.
fn parse(line: &[u8], offset: u32) -> Option<(Entry, &[u8])> {
    let mut fields = line[..line.len().min(MAX_LINE_BYTES)].splitn(3, |&byte| byte == b' ');
    let mut hex =
        || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, size) = (hex()?, hex().filter(|&size| size > 0)?);
    let name = Some(fields.next()?.trim_ascii()).filter(|name| !name.is_empty())?;
    start.checked_add(size)?;
    Some((Entry { start, size: size.try_into().ok()?, line: offset }, name))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn map_of(text: &[u8], most_bytes: usize) -> (PerfMap, PathBuf, tempfile::TempDir) {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        let path = host.proc("7/root/tmp/perf-7.map");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        let mut map = PerfMap::of_process(&host, 7);
        map.look();
        map.follow(most_bytes);
        (map, path, root)
    }

    fn name_at(map: &mut PerfMap, address: u64) -> Option<String> {
        map.name(map.find(address)?)
    }

    #[test]
    fn both_spellings_are_read_and_new_code_replaces_old() {
        let text = b"1000 100 JS:*old a.js:1\n0x2000 0x10 void Shop.pay()\r\nnonsense\n1080 10 new\n";
        let (mut map, _, _root) = map_of(text, 1 << 20);
        for _ in ["unsorted", "sorted"] {
            let names = [0x1000, 0x1080, 0x200f, 0x2010].map(|address| name_at(&mut map, address));
            assert_eq!(
                names.each_ref().map(Option::as_deref),
                [None, Some("new"), Some("void Shop.pay()"), None]
            );
            map.index.sort(100);
        }
    }

    #[test]
    fn a_map_that_is_written_anew_in_place_gives_no_wrong_name() {
        let (mut map, path, _root) = map_of(b"1000 10 pay\n2000 10 ship\n", 1 << 20);
        fs::write(path, "2000 10 box\n1000 10 send\n").unwrap();
        assert_eq!(name_at(&mut map, 0x1000), None);
        map.follow(1 << 20);
        assert_eq!(name_at(&mut map, 0x1000).unwrap(), "send");
    }

    #[test]
    fn without_room_the_oldest_names_go_and_with_room_they_return() {
        let text: String = (0..20_000).map(|index| format!("{:x} 10 f{index}\n", index * 16)).collect();
        let (mut map, _, _root) = map_of(text.as_bytes(), 16_000);
        assert!(map.bytes() < 17_000);
        assert_eq!((name_at(&mut map, 0), name_at(&mut map, 19_999 * 16).unwrap()), (None, "f19999".into()));
        assert_eq!(map.follow(1 << 20), 0);
        assert_eq!(name_at(&mut map, 0).unwrap(), "f0");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_gives_printable_names_without_overlap_within_the_bound(
            lines in vec(prop_oneof!["(0x)?[0-9a-f]{1,3} [0-9a-f]{1,2} .{0,20}", "f{15,17} [0-9a-f]{1,17} a", ".{0,30}"], 0..40),
            noise in vec(any::<u8>(), 0..20),
        ) {
            let (mut map, _, _root) = map_of(&[lines.join("\n").as_bytes(), &noise].concat(), 2000);
            map.index.sort(10);
            prop_assert!(map.index.entries.len() <= 10);
            let mut last_end = 0;
            for entry in map.index.entries.clone() {
                prop_assert!(last_end <= entry.start && !map.name(entry).unwrap_or_default().contains(char::is_control));
                last_end = entry.start + u64::from(entry.size);
            }
        }
    }
}
