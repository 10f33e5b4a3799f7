//! The three places where packets are received: the softirq, NAPI threads, and tasks that poll.

use std::{sync::Arc, time::Duration};

use anyhow::Result;

use super::{
    busy_poll::{BusyPolling, Signs},
    threads::Threads,
};
use crate::collect::{
    Context,
    probes::receiving::{ReceiveTimes, ReceiveTiming},
};

/// New threads are looked for at each reading and at least this often, when the default windows wake the machine too.
const LOOK_INTERVAL: Duration = Duration::from_secs(10);
/// A thread's time goes to the CPU that it is found on, and it may move.
const THREAD_INTERVAL: Duration = Duration::from_secs(1);

/// All three, from when the timing was switched on.
pub struct Sources {
    context: Arc<Context>,
    softirq: ReceiveTiming,
    threads: Threads,
    signs: Signs,
    pub polling: BusyPolling,
    /// The number of the [`LOOK_INTERVAL`] in which the last look fell.
    looked: Option<u64>,
}

impl Sources {
    pub fn start(context: &Arc<Context>) -> Result<Self> {
        let mut sources = Self {
            context: context.clone(),
            softirq: ReceiveTiming::start(context)?,
            threads: Threads::default(),
            signs: Signs::default(),
            polling: BusyPolling::default(),
            looked: None,
        };
        sources.follow();
        Ok(sources)
    }

    /// Looks again at once, and tries again what has failed.
    pub fn resume(&mut self) -> Result<()> {
        self.polling.retry();
        self.looked = None;
        self.follow();
        self.softirq.resume()
    }

    pub fn note_busy_polled_packets(&mut self, total: u64) {
        self.signs.note_packets(total, self.context.host.clock.now());
    }

    /// Keeps up with threads and busy polling, and says how often to do so.
    pub fn follow(&mut self) -> Duration {
        let (host, now) = (&self.context.host, self.context.host.clock.now());
        let interval = now / LOOK_INTERVAL.as_nanos() as u64;
        if self.looked.replace(interval) != Some(interval) {
            self.threads.known.look(host);
        }
        self.signs.note_settings(host, now);
        if self.threads.read(host) {
            self.signs.note(now);
        }
        let has_threads = !self.threads.known.is_empty();
        self.softirq.leave_out_napi_threads(has_threads);
        self.polling.set_wanted(self.signs.are_recent(now), &self.context);
        if has_threads { THREAD_INTERVAL } else { LOOK_INTERVAL }
    }

    pub fn read(&mut self) -> ReceiveTimes {
        self.looked = None;
        self.follow();
        let mut times = self.softirq.read();
        times.add_busy(&self.threads.busy_seconds);
        times.add(&self.polling.read());
        times
    }

    pub fn map_bytes(&self) -> u64 {
        self.softirq.map_bytes() + self.polling.map_bytes()
    }
}
