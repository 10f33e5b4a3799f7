//! Takes the log's lines at once, whatever becomes of standard error.

use std::{
    collections::VecDeque,
    io::{self, Write},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::model::Metrics;

const MAX_WAITING_BYTES: usize = 256 << 10;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static STATE: Mutex<State> = Mutex::new(State {
    messages: VecDeque::new(),
    bytes: 0,
    has_writer: false,
    is_stuck: false,
    queue_full: 0,
    write_failed: 0,
});
static CHANGED: Condvar = Condvar::new();

struct State {
    messages: VecDeque<Vec<u8>>,
    /// Those of the messages, and of the one that is being written.
    bytes: usize,
    has_writer: bool,
    /// A flush has given up, and nothing has been written since.
    is_stuck: bool,
    queue_full: u64,
    write_failed: u64,
}

/// The way to standard error. Each write is one message, which is kept or lost whole.
pub struct Backlog;

impl Write for Backlog {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let mut state = STATE.lock();
        state.has_writer =
            state.has_writer || thread::Builder::new().name("log".into()).spawn(write_out).is_ok();
        if state.bytes >= MAX_WAITING_BYTES {
            state.queue_full += lines(message);
        } else {
            state.bytes += message.len();
            state.messages.push_back(message.into());
            CHANGED.notify_all();
        }
        Ok(message.len())
    }

    /// Gives what is waiting a moment to be written.
    fn flush(&mut self) -> io::Result<()> {
        let (mut state, deadline) = (STATE.lock(), Instant::now() + FLUSH_PATIENCE);
        while state.bytes > 0 && !state.is_stuck {
            state.is_stuck = CHANGED.wait_until(&mut state, deadline).timed_out();
        }
        Ok(())
    }
}

/// Adds the counts of lost lines.
pub fn metrics(out: &mut Metrics) {
    let state = STATE.lock();
    out.lost("log", "queue_full", state.queue_full);
    out.lost("log", "write_failed", state.write_failed);
}

fn write_out() {
    loop {
        let mut state = STATE.lock();
        CHANGED.wait_while(&mut state, |state| state.messages.is_empty());
        let message = state.messages.pop_front().unwrap_or_default();
        drop(state);
        let written = io::stderr().write_all(&message);
        let mut state = STATE.lock();
        state.write_failed += written.map_or_else(|_| lines(&message), |()| 0);
        (state.bytes, state.is_stuck) = (state.bytes - message.len(), false);
        CHANGED.notify_all();
    }
}

fn lines(message: &[u8]) -> u64 {
    message.iter().filter(|&&byte| byte == b'\n').count() as u64
}
