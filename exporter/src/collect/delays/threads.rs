//! What each thread has gained since the last reading.

use std::iter;

use anyhow::Result;
use pilotlight_bpf::{
    Shared,
    accounts::{Account, Accounts, Owner, Usage},
};
use rustc_hash::FxHashMap;

use super::delay_accounting_advice;
use crate::{host::Host, model::SECOND};

/// A thread is freed once its parent has reaped it. It is given up after this long.
const LONGEST_EXIT: u64 = 60 * SECOND;

/// What a thread has gained.
pub struct Gain {
    pub owner: Owner,
    pub usage: Usage,
    /// Whether the kernel accounts its waits for I/O and memory.
    pub has_delays: bool,
}

/// The threads that are targets.
pub struct Threads {
    host: Host,
    accounts: Accounts,
    book: Book,
}

#[derive(Default)]
struct Book {
    known: FxHashMap<(u32, u64), Known>,
    max_threads: usize,
    /// When the reading before the last began, and the last; 0 if there was none.
    readings: [u64; 2],
    counts_delays: bool,
    over_limit: u64,
}

struct Known {
    owner: Owner,
    usage: Usage,
    seen: u64,
    is_exiting: bool,
}

impl Book {
    /// A thread that is new counts from its start. One that has only just become a target counts from now.
    fn take(&mut self, account: &Account, now: u64) -> Option<Gain> {
        let (Account { thread, usage, .. }, has_delays) =
            (*account, account.has_delays && self.counts_delays);
        let before = self.known.remove(&thread);
        let owner = account.owner.or(before.as_ref().map(|before| before.owner))?;
        let unseen = if thread.1 >= self.readings[0] { Usage::default() } else { usage };
        let (counted, was_exiting) =
            before.map_or((unseen, false), |before| (before.usage, before.is_exiting));
        if account.owner.is_some() {
            if self.known.len() >= self.max_threads {
                self.over_limit += 1;
                return None;
            }
            let (usage, is_exiting) = (usage.combine(counted, u64::max), was_exiting || account.is_exiting);
            self.known.insert(thread, Known { owner, usage, seen: now, is_exiting });
        }
        Some(Gain { owner, usage: usage.combine(counted, u64::saturating_sub), has_delays })
    }

    /// A thread that ends during a reading leaves its last account to the next.
    fn end_reading(&mut self, now: u64) {
        let last = self.readings[1];
        self.known
            .retain(|_, known| known.seen >= last || (known.is_exiting && known.seen + LONGEST_EXIT > now));
        self.readings = [last, now];
    }
}

impl Threads {
    /// With `follow_exits`, threads count to their very end, and so do those that live between two readings.
    pub fn load(host: &Host, bpf: &Shared, follow_exits: bool, max_threads: usize) -> Result<Self> {
        let book = Book { max_threads, ..Book::default() };
        Ok(Self { host: host.clone(), accounts: Accounts::load(bpf, follow_exits)?, book })
    }

    /// Visits each thread's gain. At the first reading, that is all since the thread began.
    pub fn read(&mut self, visit: impl FnMut(Gain)) -> Result<()> {
        let (now, living) = (self.host.clock.now(), self.accounts.threads()?);
        // A thread keeps its counters when delay accounting is turned off, and they stand still.
        self.book.counts_delays = delay_accounting_advice(&self.host).is_none();
        let accounts = iter::from_fn(|| self.accounts.next_exit()).chain(living);
        accounts.filter_map(|account| self.book.take(&account, now)).for_each(visit);
        self.book.end_reading(now);
        Ok(())
    }

    /// Visits what is left of the threads that had ended by the last reading.
    pub fn read_last_accounts(&mut self, visit: impl FnMut(Gain)) {
        self.book.known.retain(|_, known| known.is_exiting);
        let last = iter::from_fn(|| self.accounts.next_exit()).filter(|account| account.owner.is_none());
        last.filter_map(|account| self.book.take(&account, 0)).for_each(visit);
    }

    /// Whether a thread has ended whose last account has yet to come.
    pub fn awaits_exits(&self) -> bool {
        self.book.known.values().any(|known| known.is_exiting)
    }

    /// The accounts for which there was no room.
    pub fn lost(&self) -> u64 {
        self.book.over_limit + self.accounts.exits_lost()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gain(book: &mut Book, started: u64, cpu: u64, is_freed: bool) -> Option<u64> {
        let owner = (!is_freed).then_some(Owner { pid: 7, comm: [0; 16], cgroup: 1 });
        let usage = Usage { cpu, ..Usage::default() };
        let account = Account { thread: (7, started), owner, is_exiting: false, has_delays: false, usage };
        book.take(&account, 100).map(|gain| gain.usage.cpu)
    }

    #[test]
    fn each_nanosecond_counts_once_whatever_the_order_of_the_accounts() {
        let mut book = Book { max_threads: 1, readings: [50, 60], ..Book::default() };
        let gains = [(5, false), (9, false), (8, false), (12, true)]
            .map(|(cpu, last)| gain(&mut book, 55, cpu, last));
        assert_eq!(gains, [5, 4, 0, 3].map(Some));
        assert_eq!(gain(&mut book, 56, 30, true), None, "a thread that never was a target");
        assert_eq!([30, 34].map(|cpu| gain(&mut book, 10, cpu, false)), [Some(0), Some(4)], "a late target");
        assert_eq!((gain(&mut book, 70, 1, false), book.over_limit), (None, 1));
    }
}
