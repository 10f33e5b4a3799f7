//! Ruby's strings, symbols and classes.

use pilotlight_bpf::recipe::may_be_pointer;

use super::layout::{ClassNames, Layout};
use crate::unwind::runtimes::{
    Target,
    target::{MAX_NAME_BYTES, Offset},
};

/// The types in the lowest bits of an object's flags.
const CLASS: u64 = 2;
const MODULE: u64 = 3;
const STRING: u64 = 5;
const ARRAY: u64 = 7;
/// Set for a string whose bytes lie elsewhere, and for an array whose elements do not.
const EMBEDDING: u64 = 1 << 13;
const MAX_VARIABLES: usize = 256;
const MAX_DATA_WORDS: u64 = 16 << 10;

/// The objects of one process.
pub struct Objects<'a> {
    pub target: &'a dyn Target,
    pub layout: &'static Layout,
    /// The address of `ruby_global_symbols`.
    pub symbols: u64,
}

impl Objects<'_> {
    /// The table of symbols is not exported. It is the one variable that has their number, two pointers, and `+` as a name.
    pub fn find_symbols(target: &dyn Target, layout: &'static Layout) -> Option<u64> {
        let data = target.symbol(".data")?;
        let words =
            target.words(data.start, (data.end.wrapping_sub(data.start) / 8).min(MAX_DATA_WORDS) as usize)?;
        let is_likely = |fields: &[u64]| {
            (512..1 << 26).contains(&fields[0]) && fields[1..].iter().all(|&own| may_be_pointer(own))
        };
        let likely = (data.start..).step_by(8).zip(words.windows(3)).filter(|(_, fields)| is_likely(fields));
        let has_plus =
            |&symbols: &u64| Objects { target, layout, symbols }.symbol(b'+'.into()).as_deref() == Some(b"+");
        likely.map(|(address, _)| address).find(has_plus)
    }

    /// The name of an `ID`.
    pub fn symbol(&self, id: u64) -> Option<Vec<u8>> {
        const IDS_OF_A_PAGE: u64 = 512;
        // An operator's ID is its number. All others have their kind in four more bits.
        let number = if id < 1024 { id } else { id >> 4 };
        let page = self.element(self.target.word(self.symbols, 16)?, number / IDS_OF_A_PAGE)?;
        self.text(self.element(page, number % IDS_OF_A_PAGE * 2)?)
    }

    pub fn text(&self, text: u64) -> Option<Vec<u8>> {
        let flags = self.flags(text, &[STRING])?;
        let (start, length) = match (flags & EMBEDDING == 0, self.layout.is_3_1) {
            (true, true) => (text + 16, flags >> 14 & 31),
            (true, false) => (text + 24, self.target.word(text, 16)?),
            (false, _) => (self.target.word(text, 24)?, self.target.word(text, 16)?),
        };
        self.target.read(start, length.min(MAX_NAME_BYTES) as usize)
    }

    /// A file is its path, or an array of that and its real path.
    pub fn path(&self, file: u64) -> Option<Vec<u8>> {
        self.text(file)
            .or_else(|| self.text(self.element(file, 1)?))
            .or_else(|| self.text(self.element(file, 0)?))
    }

    /// What stands before the name of a class's method: `Books#`, or `Books.` for its singleton's. Empty if it has no name.
    pub fn prefix(&self, class: u64) -> Vec<u8> {
        let prefix = || {
            let is_singleton = self.flags(class, &[CLASS, MODULE])? & (self.layout.singleton | 31)
                == self.layout.singleton | CLASS;
            let named = if is_singleton { self.hidden(class, "__attached__")? } else { class };
            self.flags(named, &[CLASS, MODULE])?;
            let name =
                self.text(self.hidden(named, "__classpath__")?).filter(|name| !name.starts_with(b"#<"))?;
            Some([&*name, if is_singleton { b"." } else { b"#" }].concat())
        };
        prefix().unwrap_or_default()
    }

    fn flags(&self, object: u64, types: &[u64]) -> Option<u64> {
        self.target
            .word(Some(object).filter(|&own| may_be_pointer(own))?, 0)
            .filter(|flags| types.contains(&(flags & 31)))
    }

    fn element(&self, array: u64, index: u64) -> Option<u64> {
        let flags = self.flags(array, &[ARRAY])?;
        let (start, length) = match flags & EMBEDDING {
            0 => (self.target.word(array, 32)?, self.target.word(array, 16)?),
            _ => (array + 16, flags >> 15 & if self.layout.is_3_1 { 3 } else { 127 }),
        };
        self.target.word(start, index.checked_mul(8).filter(|_| index < length)?)
    }

    /// One of the two things that Ruby itself notes of a class.
    fn hidden(&self, class: u64, variable: &str) -> Option<u64> {
        let (target, is_wanted) =
            (self.target, |id| self.symbol(id).is_some_and(|name| name == variable.as_bytes()));
        match self.layout.class_names {
            ClassNames::Fields { name, attached } => {
                target.word(class, if variable == "__attached__" { attached } else { name })
            }
            ClassNames::Table => {
                let table = target.word(target.word(class, 24)?, 8)?;
                let count = (target.word(table, 40)? as usize).min(MAX_VARIABLES);
                let entries = target.words(target.word(table, 48)?, 3 * count)?;
                entries.chunks_exact(3).find(|entry| is_wanted(entry[1])).map(|entry| entry[2])
            }
            ClassNames::Shape => {
                let shapes =
                    target.word(target.word(target.symbol("ruby_current_vm_ptr")?.start, 0)?, 376)?;
                let shape = |id: u32| (u64::from(id) * 32).added_to(shapes);
                let first = target.u32(class, 4).map(shape);
                let mut chain = std::iter::successors(first, |&own| {
                    target.u32(own, 28).filter(|&parent| parent != u32::MAX).map(shape)
                });
                let own = chain
                    .by_ref()
                    .take(MAX_VARIABLES)
                    .find(|&own| target.word(own, 8).is_some_and(is_wanted))?;
                target.word(target.word(class, 32)?, 8 * u64::from(target.u32(own, 16)?.checked_sub(1)?))
            }
        }
    }
}
