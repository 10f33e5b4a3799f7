//! Passes results from a thread that may be slow to readers that must not be.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// A value, and the moment of the monotonic clock up to which it is complete.
#[derive(Default)]
pub(super) struct Published<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Default)]
struct State<T> {
    value: T,
    as_of: u64,
    /// A reader has given up waiting, and nothing has been published since.
    is_overdue: bool,
}

impl<T> Published<T> {
    /// Changes the value, which is then complete up to `as_of`.
    pub fn publish(&self, as_of: u64, change: impl FnOnce(&mut T)) {
        let mut state = self.state.lock();
        change(&mut state.value);
        (state.as_of, state.is_overdue) = (as_of, false);
        self.changed.notify_all();
    }

    /// Reads the value once it is complete up to `moment`, or as it is at `deadline`. A publisher
    /// that is stuck costs one reader that wait, and the later ones nothing.
    pub fn read<R>(&self, moment: u64, deadline: Instant, read: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.state.lock();
        while state.as_of < moment && !state.is_overdue {
            if self.changed.wait_until(&mut state, deadline).timed_out() {
                state.is_overdue = state.as_of < moment;
            }
        }
        read(&mut state.value)
    }
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;

    #[test]
    fn a_reader_waits_for_a_fresh_value_but_not_twice_for_a_stuck_publisher() {
        let (published, never) = (Published::<u32>::default(), Instant::now() + Duration::from_secs(3600));
        published.publish(10, |value| *value = 1);
        assert_eq!(published.read(20, Instant::now(), |value| *value), 1);
        assert_eq!(published.read(30, never, |value| *value), 1);

        published.publish(25, |value| *value = 2);
        thread::scope(|scope| {
            let reader = scope.spawn(|| published.read(30, never, |value| *value));
            published.publish(30, |value| *value = 3);
            assert_eq!(reader.join().unwrap(), 3);
        });
    }
}
