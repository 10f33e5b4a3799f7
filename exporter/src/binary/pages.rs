//! Keeps the pages that small reads have touched.
//!
//! Each read of a file is a round trip to the reader process, and one that is closed takes several more. The
//! unwind data of functions that run together mostly lies together, so a few pages save nearly all of them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Source;

const PAGE_BYTES: u64 = 4096;
const MAX_BYTES: usize = 1 << 20;

/// Pages of any number of files. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Pages(Arc<Mutex<Kept>>);

#[derive(Debug, Default)]
struct Kept {
    /// By file and offset, each with the count of reads when it was last used.
    pages: FxHashMap<(u64, u64), (u64, Vec<u8>)>,
    reads: u64,
    most: usize,
}

/// One file, read through [`Pages`].
#[derive(Debug)]
pub struct Paged {
    pages: Pages,
    serial: u64,
    pub(super) size: u64,
    file: Option<Source>,
    has_missed: AtomicBool,
}

impl Pages {
    /// Keeps no more than `bytes` from now on, or one page.
    pub fn limit(&self, bytes: usize) {
        let mut kept = self.0.lock();
        kept.most = bytes.min(MAX_BYTES) / PAGE_BYTES as usize;
        let most = kept.most;
        kept.keep(most);
    }

    /// The content that `serial` stands for. Without `file`, a read of what is not kept fails, and
    /// [`Source::has_missed`] says so.
    pub fn source(&self, serial: u64, size: u64, file: Option<Source>) -> Source {
        Source::Paged(Arc::new(Paged { pages: self.clone(), serial, size, file, has_missed: false.into() }))
    }
}

impl Kept {
    /// Gives up the pages that were used longest ago, until so many are left.
    fn keep(&mut self, count: usize) {
        while self.pages.len() > count {
            let oldest = self.pages.iter().min_by_key(|(_, (used, _))| *used).map(|(key, _)| *key);
            oldest.map(|key| self.pages.remove(&key));
        }
    }
}

impl Paged {
    /// The range must lie within the size.
    pub(super) fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        if length > PAGE_BYTES {
            return self.file()?.read(offset, length);
        }
        let (mut kept, mut bytes, end) = (self.pages.0.lock(), Vec::new(), offset + length);
        for start in (offset - offset % PAGE_BYTES..end).step_by(PAGE_BYTES as usize) {
            let key = (self.serial, start);
            if !kept.pages.contains_key(&key) {
                let page = self.file()?.read(start, PAGE_BYTES.min(self.size - start))?;
                let others = kept.most.saturating_sub(1);
                kept.keep(others);
                kept.pages.insert(key, (0, page));
            }
            let Kept { pages, reads, .. } = &mut *kept;
            let (used, page) = pages.get_mut(&key).context("a page is gone")?;
            *reads += 1;
            *used = *reads;
            let wanted = offset.saturating_sub(start) as usize..PAGE_BYTES.min(end - start) as usize;
            bytes.extend(&page[wanted]);
        }
        Ok(bytes)
    }

    pub(super) fn has_missed(&self) -> bool {
        self.has_missed.load(Relaxed)
    }

    fn file(&self) -> Result<&Source> {
        self.has_missed.fetch_or(self.file.is_none(), Relaxed);
        self.file.as_ref().context("the file is not open")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const SIZE: u64 = 5 * PAGE_BYTES + 100;

    fn file(serial: u64) -> Source {
        Source::Memory(Arc::new((0..SIZE).map(|at| (at % 251 + serial) as u8).collect()))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn gives_each_file_its_own_bytes_and_keeps_to_its_limit(
            most in 0..8_usize,
            reads in vec((0..2_u64, 0..SIZE + 9, 0..PAGE_BYTES + 500), 1..30),
        ) {
            let (pages, files) = (Pages::default(), [file(0), file(1)]);
            pages.limit(most * PAGE_BYTES as usize);
            for (serial, offset, length) in reads {
                let file = &files[serial as usize];
                let paged = pages.source(serial, SIZE, Some(file.clone()));
                prop_assert_eq!(paged.read(offset, length).ok(), file.read(offset, length).ok());
                prop_assert!(!paged.has_missed() && pages.0.lock().pages.len() <= most.max(1));
            }
        }
    }

    #[test]
    fn a_kept_page_needs_no_file_and_any_other_is_missed() {
        let pages = Pages::default();
        pages.limit(MAX_BYTES);
        pages.source(0, SIZE, Some(file(0))).read(10, 1).unwrap();
        let closed = pages.source(0, SIZE, None);
        assert_eq!(closed.read(502, 3).unwrap(), [0, 1, 2]);
        assert!(!closed.has_missed());
        assert!(closed.read(PAGE_BYTES - 1, 2).is_err() && closed.has_missed());
    }
}
