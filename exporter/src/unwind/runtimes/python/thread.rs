//! Finds the way from a thread to its `PyThreadState`.
//!
//! CPython keeps that under a key of `pthread_setspecific`, also while the thread has released the GIL. Where the
//! C library puts a key's value is searched for once. It is the same for every thread, and needs no symbol.

use pilotlight_bpf::recipe::may_be_pointer;

use super::layout::Layout;
use crate::{
    arch::jit::THREAD_RECORD,
    unwind::runtimes::{
        Target,
        target::{Offset, number},
    },
};

/// musl has a pointer to the values among the record's first words; glibc has the values in the record.
const WORDS_WITH_TABLE: usize = 20;
const KEYS: usize = 16;

/// The offsets to follow from the thread pointer, if this thread has a state.
pub fn find_state(target: &dyn Target, layout: &Layout, thread_pointer: u64) -> Option<Vec<i16>> {
    let start = THREAD_RECORD.start.added_to(thread_pointer);
    // musl's record is short, and may lie at the end of a mapping.
    let record =
        target.words(start, THREAD_RECORD.len() / 8).or_else(|| target.words(start, WORDS_WITH_TABLE))?;
    let fields = || (THREAD_RECORD.start as i16..).step_by(8).zip(record.iter().copied());
    let first_state = |candidates: Vec<(Vec<i16>, u64)>| {
        let ids: Vec<_> =
            candidates.iter().map(|(_, state)| (layout.thread_id.added_to(*state), 8)).collect();
        let is_own = |id: &Option<Vec<u8>>| id.as_deref().map(number) == Some(start);
        candidates
            .into_iter()
            .zip(target.read_each(&ids))
            .find(|(_, id)| is_own(id))
            .map(|((path, _), _)| path)
    };
    let is_elsewhere = |word: u64| may_be_pointer(word) && word.abs_diff(start) > 4096;
    first_state(
        fields().filter(|(_, word)| is_elsewhere(*word)).map(|(field, word)| (vec![field], word)).collect(),
    )
    .or_else(|| {
        let tables: Vec<_> =
            fields().take(WORDS_WITH_TABLE).filter(|(_, word)| may_be_pointer(*word)).collect();
        let values =
            target.read_each(&tables.iter().map(|(_, table)| (*table, 8 * KEYS)).collect::<Vec<_>>());
        let mut candidates = Vec::new();
        for ((field, _), values) in tables.into_iter().zip(values) {
            let values =
                (0..).step_by(8).zip(values.iter().flat_map(|bytes| bytes.chunks_exact(8).map(number)));
            candidates.extend(
                values.filter(|(_, word)| is_elsewhere(*word)).map(|(key, word)| (vec![field, key], word)),
            );
        }
        first_state(candidates)
    })
}
