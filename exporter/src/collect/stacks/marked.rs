//! The threads whose stacks get the labels `pid` and `tid`: those that should be reading a full socket.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::model::SECOND;

/// A mark is renewed at each look at the socket, and reaches to the next.
const REACH: u64 = SECOND / 40;
/// A stack may be labelled this long after it was taken.
const KEPT: u64 = 30 * SECOND;

/// When each thread was last marked.
#[derive(Clone, Default)]
pub struct Marked(Arc<Mutex<FxHashMap<u32, u64>>>);

impl Marked {
    /// Whether a thread was still marked at this time. What it did once its queue was empty explains nothing.
    pub fn has(&self, tid: u32, time: u64) -> bool {
        self.0.lock().get(&tid).is_some_and(|&last| time <= last + REACH)
    }

    pub fn mark(&self, tid: u32, now: u64) {
        let mut all = self.0.lock();
        if all.insert(tid, now).is_none() {
            all.retain(|_, last| now < *last + KEPT);
        }
    }
}
