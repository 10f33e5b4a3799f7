//! What a socket's readers did while its queue was pressed.

use super::{
    case::Case,
    stacks::Stacks,
    words::{bytes, counted, duration, list, number, percent},
};
use crate::model::{Buffer, Evidence, Queue, Quota, SocketWatch, ThreadWatch, Times};

/// A state that takes this share of the time is the reason why the queue was not read.
pub const MOSTLY: f64 = 0.6;
/// Less pressed time than this, in nanoseconds, says nothing about the reader.
const LEAST_TIME: u64 = 200_000_000;
/// A pause of the reader that is shorter than this, in nanoseconds, cannot be told from a burst.
const SHORTEST_PAUSE: u64 = 30_000_000;

/// A socket, and the threads that read it or might.
pub struct Reader<'a> {
    pub socket: &'a SocketWatch,
    pub queue: &'a Queue,
    /// The most active first.
    pub threads: Vec<&'a ThreadWatch>,
    /// Whether they have been seen to read, or are the only thread there is.
    pub is_known: bool,
    /// Of all of them.
    pub times: Times,
    /// The share of their CPU that went into receiving packets, if that is most of it.
    pub displaced: Option<f64>,
}

/// `part` of `whole`; 0 of nothing.
pub fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn active(times: &Times) -> u64 {
    times.running + times.runqueue + times.throttled
}

impl<'a> Reader<'a> {
    /// `None` if the socket was not watched during the loss.
    pub fn of(case: &'a Case, stacks: &Stacks) -> Option<Self> {
        let socket = case.socket()?;
        let mut threads: Vec<_> = socket.threads.iter().filter(|own| own.times.total() > 0).collect();
        let is_known = threads.len() == 1 || threads.iter().any(|own| own.is_reader);
        threads.retain(|own| own.is_reader || !is_known || socket.threads.iter().all(|own| !own.is_reader));
        threads.sort_by_key(|own| std::cmp::Reverse((active(&own.times), own.times.total())));
        let mut times = Times::default();
        threads.iter().for_each(|own| times += own.times);
        let displaced = Some(case.receiving.busy(threads.first()?.cpu)).filter(|&busy| busy >= MOSTLY);
        let mut reader = Self { socket, queue: &socket.queue, threads, is_known, times, displaced };
        // The softirq runs on the time of the thread that it interrupts.
        let taken = (times.running as f64 * displaced.unwrap_or(0.0).min(1.0)) as u64;
        (reader.times.running, reader.times.runqueue) = (times.running - taken, times.runqueue + taken);
        // A goroutine moves from thread to thread, and those that it has left sleep.
        if reader.could_be_one_busy_task() && reader.kept_reading() && stacks.show_go(&reader.threads) {
            reader.times.sleeping = 0;
        }
        Some(reader)
    }

    /// Whether the queue was pressed for long enough to judge the reader by.
    pub fn is_measured(&self) -> bool {
        self.queue.pressed >= LEAST_TIME
    }

    /// Whether the queue stood full, and did not just overflow now and then.
    pub fn stood_full(&self) -> bool {
        self.queue.full >= LEAST_TIME && self.queue.full >= self.queue.pressed / 2
    }

    /// The share of the time in some states. If the reader may be any of the threads, it is the least of theirs.
    pub fn share(&self, states: impl Fn(&Times) -> u64) -> f64 {
        let of = |times: &Times| share(states(times), times.total());
        if self.is_known {
            of(&self.times)
        } else {
            self.threads.iter().map(|own| of(&own.times)).fold(1.0, f64::min)
        }
    }

    /// Whether several threads were together as active as one that never rests.
    pub fn could_be_one_busy_task(&self) -> bool {
        self.is_known && self.threads.len() > 1 && share(active(&self.times), self.queue.pressed) >= MOSTLY
    }

    /// Whether its process as a whole was too active for a task that moves among its threads to have mostly slept.
    pub fn others_were_busy(&self) -> bool {
        share(self.socket.threads.iter().map(|own| active(&own.times)).sum(), self.queue.pressed)
            > 1.0 - MOSTLY
    }

    /// Whether reads went on while the queue was full.
    pub fn kept_reading(&self) -> bool {
        self.queue.counted > 0 && self.queue.unread <= self.queue.counted / 4
    }

    /// Whether the queue was mostly empty, and overflowed in bursts that the reader was not away for.
    pub fn kept_up_between_bursts(&self) -> bool {
        let Queue { looks, empty_looks, bursts, full, .. } = *self.queue;
        bursts >= 2
            && empty_looks >= looks / 2
            && (full / bursts < SHORTEST_PAUSE || self.kept_reading())
            && self.share(|times| times.runqueue) < 0.75
    }

    /// The CPU time that reading every packet would have taken, as a share of the time for which it ran or
    /// was ready to. `None` unless reads can be taken for packets.
    pub fn demand(&self) -> Option<f64> {
        let Queue { reads, dropped_while_counted: dropped, counted, has_batched_reads, .. } = *self.queue;
        let running = share(self.times.running, self.times.running + self.times.runqueue);
        (reads > 0 && counted >= LEAST_TIME && !has_batched_reads)
            .then(|| running / share(reads, reads + dropped))
    }

    /// The quota that ran out most often.
    pub fn quota(&self) -> Option<Quota> {
        let quotas = self.threads.iter().filter_map(|own| own.quota);
        quotas.filter(|own| own.throttled_periods > 0).max_by_key(|own| own.throttled_periods)
    }

    /// `read its socket`, or what a listener does instead.
    pub fn duty(&self) -> &'static str {
        if self.socket.buffer.is_listener { "accept its connections" } else { "read its socket" }
    }

    /// What every finding about a socket shows: its threads' states, its queue and its reads.
    pub fn evidence(&self) -> Vec<Evidence> {
        let Queue { counted: time, reads, .. } = *self.queue;
        let reading = (time > 0).then(|| {
            let (calls, text) =
                (counted(reads, "call"), if self.socket.buffer.is_listener { "accept" } else { "read" });
            Evidence::new(format!(
                "Its calls were counted for {} of that time, and it made {calls} to {text}.",
                duration(time)
            ))
            .with("reads", reads)
        });
        [self.states()].into_iter().chain(reading).chain([queue_evidence(self.socket)]).collect()
    }

    fn states(&self) -> Evidence {
        let Times { running, runqueue, throttled, stopped, frozen, sleeping, io } = self.times;
        let mut states = [
            (running, "running", "running"),
            (runqueue, "runqueue", "waiting for a CPU"),
            (throttled, "throttled", "throttled"),
            (stopped, "stopped", "stopped"),
            (frozen, "frozen", "frozen"),
            (sleeping, "sleep", "asleep"),
            (io, "io", "waiting for I/O"),
        ];
        states.sort_by_key(|&(time, ..)| std::cmp::Reverse(time));
        let states = states.map(|(time, name, words)| (share(time, self.times.total()), name, words));
        let states = states.iter().filter(|&&(share, ..)| share >= 0.01);
        let who = match &self.threads[..] {
            [only] => format!("thread {} ({}) was", only.tid, only.comm),
            all if self.is_known => format!("its {} reading threads were", all.len()),
            all => format!("no thread was seen to read it, and the {} that ran last were", all.len()),
        };
        let words = list(states.clone().map(|(share, _, words)| format!("{} {words}", percent(*share))));
        let text = format!(
            "In the {} for which the queue was full or overflowing, {who} {words}.",
            duration(self.queue.pressed)
        );
        states.fold(Evidence::new(text), |evidence, (share, name, _)| {
            evidence.with(name, (share * 100.0).round() / 100.0)
        })
    }
}

/// The size of a socket's queue: `a buffer of 208 KiB (212992 bytes)`.
pub fn size_of_queue(buffer: &Buffer) -> String {
    match buffer.is_listener {
        true => format!("backlog of {}", counted(buffer.capacity, "connection")),
        false => format!("receive buffer of {}", bytes(buffer.capacity)),
    }
}

/// How full a socket's queue was.
pub fn queue_evidence(socket: &SocketWatch) -> Evidence {
    let (Queue { looks, full_looks, empty_looks, most_queued, .. }, buffer) = (socket.queue, &socket.buffer);
    let [all, full, empty] = [looks, full_looks, empty_looks].map(number);
    let text = format!(
        "Its {} was at least half full at {full} of {all} looks, and nearly empty at {empty}.",
        size_of_queue(buffer)
    );
    let (capacity, queued) =
        if buffer.is_listener { ("backlog", "most_queued") } else { ("buffer_bytes", "most_queued_bytes") };
    Evidence::new(text)
        .with(capacity, buffer.capacity)
        .with(queued, most_queued)
        .with("looks", looks)
        .with("full", full_looks)
        .with("empty", empty_looks)
}
