//! Tells a thread that has nothing to do from one that is held up.

use crate::model::{SECOND, Stack};

/// A sleep that lasts this long may be a wait for work.
pub const LONG_SLEEP: u64 = SECOND;

/// Parts of the names of functions in which a thread waits for a lock or for a peer, however long.
const HELD_UP_IN: [&str; 19] = [
    "pthread_mutex_",
    "pthread_rwlock_",
    "__lll_lock_wait",
    "ObjectMonitor::enter",
    "ReentrantLock",
    "ReentrantReadWriteLock",
    "StampedLock",
    "::lock_contended",
    "::read_contended",
    "::write_contended",
    // Postgres has locks of its own.
    "ProcSleep",
    "LWLockAcquire",
    "futex_lock_pi",
    "_lock_inode_wait",
    "sys_flock",
    "fcntl_setlk",
    "tcp_recvmsg",
    "tcp_sendmsg",
    "inet_stream_connect",
];

/// Whether a long sleep at this stack is to be taken for a wait for work.
pub fn may_be_idle(stack: &Stack) -> bool {
    !stack.functions_from_root().any(|(_, line)| HELD_UP_IN.iter().any(|part| line.function.contains(part)))
}

/// One name for all threads of a pool: `worker-*` for `worker-12`.
pub fn pool_name(thread: &str) -> String {
    match thread.trim_end_matches(|c: char| c.is_ascii_digit()) {
        stem if stem.len() < thread.len()
            && stem.ends_with(|c: char| !c.is_ascii_alphanumeric() && c != '.') =>
        {
            format!("{stem}*")
        }
        _ => thread.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_threads_number_is_left_out_and_a_programs_version_is_not() {
        let names = ["pool-1-thread-7", "GC Thread#12", "worker 3", "python3", "python3.11", "7"];
        assert_eq!(
            names.map(super::pool_name),
            ["pool-1-thread-*", "GC Thread#*", "worker *", "python3", "python3.11", "7"]
        );
    }
}
