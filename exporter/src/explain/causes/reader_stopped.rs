//! The reader was stopped by a signal or a debugger, or frozen with its cgroup.

use super::{Account, Cause, Inquest};
use crate::{
    explain::reader::{MOSTLY, share},
    model::{ThreadWatch, Times},
};

pub const CAUSE: Cause = Cause { name: "reader_stopped", holds, tell };

fn is_stopped(thread: &ThreadWatch) -> bool {
    share(thread.times.stopped + thread.times.frozen, thread.times.total()) >= MOSTLY
}

/// A server's first process may sleep on while its workers are stopped.
fn holds(inquest: &Inquest) -> bool {
    let is_asleep = |times: &Times| share(times.sleeping, times.total()) >= 0.9;
    inquest.reader_was(|reader| {
        let is_away =
            |thread: &&ThreadWatch| is_stopped(thread) || (!reader.is_known && is_asleep(&thread.times));
        reader.threads.iter().any(|thread| is_stopped(thread)) && reader.threads.iter().all(is_away)
    })
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let (duty, pid) = (reader.duty(), reader.threads.iter().find(|own| is_stopped(own)).map_or(0, |own| own.pid));
        let (why, fix) = if reader.times.frozen > reader.times.stopped {
            (
                format!("Its cgroup was frozen, so it did not {duty}."),
                "Thaw it, and find what froze it: a paused container, a checkpoint or a backup.".to_owned(),
            )
        } else {
            (
                format!("It was stopped by a signal or a debugger, so it did not {duty}."),
                format!("If it is still stopped, detach the debugger or run kill -CONT {pid}. Then find what stopped it."),
            )
        };
        Account { why, evidence: Vec::new(), fix }
    })
}
