//! Finds the thread-local variable that points to a thread's `rb_execution_context_t`. It has no symbol from 3.3 on.

use pilotlight_bpf::recipe::may_be_pointer;

use super::layout::Layout;
use crate::{
    arch::jit::TLS_TABLE,
    unwind::runtimes::{Target, target::number},
};

const MAX_LIBRARIES: usize = 32;
const MAX_LOCAL_BYTES: u64 = 64 << 10;
const MAX_CANDIDATES: usize = 512;

/// The variable's distance from the thread pointer, if this thread runs Ruby.
pub fn find_context(target: &dyn Target, layout: &Layout, thread_pointer: u64) -> Option<u64> {
    // The variables of the libraries that a program starts with lie together, next to the thread pointer.
    let blocks = target.words(target.word(thread_pointer, TLS_TABLE)?, MAX_LIBRARIES)?;
    let start =
        blocks.into_iter().filter(|&block| thread_pointer.wrapping_sub(block) < MAX_LOCAL_BYTES).min()? & !7;
    let words = target.words(start, (thread_pointer - start) as usize / 8)?;
    let variables =
        (start..thread_pointer & !7).step_by(8).zip(words).filter(|(_, word)| may_be_pointer(*word));
    let candidates: Vec<_> = variables.take(MAX_CANDIDATES).collect();
    let contexts =
        target.read_each(&candidates.iter().map(|(_, context)| (*context, 24)).collect::<Vec<_>>());
    // A context starts with its stack, the stack's size in words, and its innermost frame, which grow from the end.
    let is_context = |bytes: &[u8]| {
        let [stack, words, frame] = [0, 8, 16].map(|at| number(&bytes[at..at + 8]));
        let used = || (stack + 8 * words).checked_sub(frame).filter(|&used| used > 0 && frame > stack);
        may_be_pointer(stack)
            && (512..1 << 28).contains(&words)
            && used().is_some_and(|used| used.is_multiple_of(layout.frame_bytes as u64))
    };
    let ((variable, _), _) =
        candidates.into_iter().zip(contexts).find(|(_, bytes)| bytes.as_deref().is_some_and(is_context))?;
    Some(variable.wrapping_sub(thread_pointer))
}
