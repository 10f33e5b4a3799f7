//! Sums what a socket and its threads did from one look to the next. It does no I/O.

use pilotlight_bpf::readers::{QuotaLook, SocketLook, ThreadLook, ThreadState};

use crate::model::{Queue, Quota, Times};

/// One look at a socket.
#[derive(Clone, Copy)]
pub struct Look {
    pub time: u64,
    pub socket: SocketLook,
    /// The same at two looks if all reads between them were counted.
    pub counting: Option<u64>,
    /// Whether any of its threads was ready to run, and out of quota.
    pub is_throttled: bool,
}

/// A socket's queue.
#[derive(Default)]
pub struct QueueTally {
    pub last: Option<Look>,
    has_emptied: bool,
    pub sums: Queue,
}

/// One thread.
#[derive(Default)]
pub struct ThreadTally {
    last: Option<(u64, ThreadLook)>,
    /// The kernel's accounts lag, so the time that they leave over may be negative for a while.
    running: i64,
    runqueue: i64,
    throttled: i64,
    stopped: i64,
    frozen: i64,
    sleeping: i64,
    io: i64,
    /// As it was when the sums were last taken.
    first_quota: Option<QuotaLook>,
    pub cpu: u32,
}

fn is_full(socket: &SocketLook) -> bool {
    socket.queued > 0 && u64::from(socket.queued) * 2 >= socket.capacity.into()
}

/// Whether a thread is kept from running by its quota.
pub fn is_throttled(thread: &ThreadLook) -> bool {
    thread.is_throttled && thread.state == ThreadState::Runnable
}

impl QueueTally {
    /// Adds a look, and says whether the time since the last was pressed. `throttled` is the most of that
    /// time for which any thread was throttled.
    pub fn add(&mut self, now: Look, throttled: u64) -> bool {
        let (sums, socket) = (&mut self.sums, &now.socket);
        let is_empty = u64::from(socket.queued) * 4 < socket.capacity.max(1).into();
        sums.looks += 1;
        sums.full_looks += u64::from(is_full(socket));
        sums.empty_looks += u64::from(is_empty);
        sums.most_queued = sums.most_queued.max(socket.queued.into());
        sums.has_batched_reads = socket.has_batched_reads;
        let mut is_pressed = false;
        if let Some(before) = self.last.replace(now) {
            let (elapsed, was_full) = (now.time - before.time, is_full(&before.socket) && is_full(socket));
            let dropped = u64::from(socket.drops.wrapping_sub(before.socket.drops));
            is_pressed = was_full || dropped > 0;
            sums.dropped += dropped;
            sums.dropped_while_throttled += if before.is_throttled { dropped } else { 0 };
            sums.bursts += u64::from(dropped > 0 && std::mem::take(&mut self.has_emptied));
            sums.full += if was_full { elapsed } else { 0 };
            sums.pressed += if is_pressed { elapsed } else { 0 };
            sums.throttled += if is_pressed { throttled.min(elapsed) } else { 0 };
            if was_full && now.counting.is_some() && now.counting == before.counting {
                let reads = socket.reads.saturating_sub(before.socket.reads);
                sums.counted += elapsed;
                sums.unread += if reads == 0 { elapsed } else { 0 };
                sums.reads += reads;
                sums.dropped_while_counted += dropped;
            }
        }
        self.has_emptied |= is_empty;
        is_pressed
    }
}

impl ThreadTally {
    /// For how long it has been throttled since the last look.
    pub fn throttled_until(&self, time: u64, now: &ThreadLook) -> u64 {
        self.divide(time, now).map_or(0, |parts| parts.throttled.max(0) as u64)
    }

    /// Adds a look. The time since the last counts only if the queue was pressed.
    pub fn add(&mut self, time: u64, now: ThreadLook, is_pressed: bool) {
        if let Some(parts) = self.divide(time, &now).filter(|_| is_pressed) {
            self.running += parts.running;
            self.runqueue += parts.runqueue;
            self.throttled += parts.throttled;
            self.stopped += parts.stopped;
            self.frozen += parts.frozen;
            self.sleeping += parts.sleeping;
            self.io += parts.io;
            self.cpu = now.cpu;
        }
        if self.first_quota.map(|first| first.level) != now.quota.map(|quota| quota.level) {
            self.first_quota = now.quota;
        }
        self.last = Some((time, now));
    }

    /// The sums since the last call.
    pub fn take(&mut self) -> (Times, Option<Quota>) {
        let (last, cpu) = (self.last, self.cpu);
        let quota = last.and_then(|(_, look)| look.quota);
        let sums = std::mem::replace(self, Self { last, cpu, first_quota: quota, ..Self::default() });
        let [running, runqueue, throttled, stopped, frozen, sleeping, io] =
            [sums.running, sums.runqueue, sums.throttled, sums.stopped, sums.frozen, sums.sleeping, sums.io]
                .map(|sum| sum.max(0) as u64);
        let quota = quota.zip(sums.first_quota).map(|(now, first)| Quota {
            cores: now.nanoseconds as f64 / now.period.max(1) as f64,
            periods: now.periods.saturating_sub(first.periods).into(),
            throttled_periods: now.throttled_periods.saturating_sub(first.throttled_periods).into(),
            is_inherited: now.level > 0,
        });
        (Times { running, runqueue, throttled, stopped, frozen, sleeping, io }, quota)
    }

    /// The scheduler accounts running and waiting. What is left is named by the states at both looks.
    fn divide(&self, time: u64, now: &ThreadLook) -> Option<Self> {
        let (then, before) = self.last?;
        let running = now.running.wrapping_sub(before.running) as i64;
        let mut waiting = now.waiting.wrapping_sub(before.waiting) as i64;
        let rest = (time - then) as i64 - running - waiting;
        let was = |state| before.state == state || now.state == state;
        let mut parts = Self { running, ..Self::default() };
        let was_throttled = is_throttled(&before) || is_throttled(now);
        let never_slept = now.sleeps == before.sleeps && before.state == ThreadState::Runnable;
        *match () {
            () if was(ThreadState::Frozen) => &mut parts.frozen,
            () if was(ThreadState::Stopped) => &mut parts.stopped,
            // From Linux 6.18 a throttled thread leaves the run queue, and the scheduler counts no wait.
            () if never_slept || (is_throttled(&before) && is_throttled(now)) => &mut waiting,
            () if was(ThreadState::Io) => &mut parts.io,
            () => &mut parts.sleeping,
        } += rest;
        *if was_throttled { &mut parts.throttled } else { &mut parts.runqueue } = waiting;
        Some(parts)
    }
}
