//! A socket that loses packets and its readers, looked at some forty times a second.
//!
//! These types are part of the stored format too. Times are in nanoseconds.

use std::{cmp::Reverse, ops::AddAssign, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Labels;

const MAX_THREADS: usize = 64;
const MAX_RIVALS: usize = 8;

/// What the looks at one socket showed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SocketWatch {
    /// Its `netns`, `namespace`, `pod`, `protocol`, `port` and `comm`.
    pub labels: Arc<Labels>,
    pub inode: u64,
    /// The process that holds it.
    pub pid: u32,
    pub buffer: Buffer,
    pub queue: Queue,
    /// Its readers, and its holders' other threads that ran last. Once a reader is known, only those that ran at all.
    pub threads: Vec<ThreadWatch>,
    /// Who used the readers' CPUs while they waited.
    pub rivals: Vec<Rival>,
}

/// How much a socket can hold: connections if it listens, else bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Buffer {
    pub is_listener: bool,
    pub capacity: u64,
    /// Whether the program has set `SO_RCVBUF`.
    pub is_sized_by_program: bool,
    /// `net.core.somaxconn`, or `net.core.rmem_max`.
    pub system_limit: Option<u64>,
}

/// The state of its queue. The time between two looks is *full* if the queue was at least half full at
/// both, and *pressed* if it is full or the socket dropped a packet in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub looks: u64,
    /// The looks at which it was at least half full, and those at which it was under a quarter.
    pub full_looks: u64,
    pub empty_looks: u64,
    pub most_queued: u64,
    /// By the socket's own count.
    pub dropped: u64,
    /// How often drops began after the queue had been seen empty.
    pub bursts: u64,
    pub full: u64,
    pub pressed: u64,
    /// The pressed time for which a thread was throttled, and the drops that came while one was.
    pub throttled: u64,
    pub dropped_while_throttled: u64,
    /// The full time in which reads were counted, the part of that with none, and its reads and drops.
    pub counted: u64,
    pub unread: u64,
    pub reads: u64,
    pub dropped_while_counted: u64,
    /// Whether one read can take many packets.
    pub has_batched_reads: bool,
}

/// One thread of a process that holds the socket.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadWatch {
    pub pid: u32,
    pub tid: u32,
    pub comm: String,
    /// Whether it has been seen to read the socket.
    pub is_reader: bool,
    /// Whether it passes the target filter. If not, no stacks of it are taken.
    pub is_target: bool,
    /// The last that it was on while the queue was pressed.
    pub cpu: u32,
    /// What it did while the queue was pressed.
    pub times: Times,
    pub quota: Option<Quota>,
}

/// A thread's time, by its state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    pub running: u64,
    pub runqueue: u64,
    pub throttled: u64,
    pub stopped: u64,
    pub frozen: u64,
    pub sleeping: u64,
    pub io: u64,
}

/// A cgroup's CPU quota, and its periods while the socket was watched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub cores: f64,
    pub periods: u64,
    pub throttled_periods: u64,
    /// Whether it is that of a cgroup above the thread's own, such as its pod's.
    pub is_inherited: bool,
}

/// The processes of one name in one workload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rival {
    /// Its `comm`, and those of its workload.
    pub labels: Labels,
    /// One of them.
    pub pid: u32,
    pub running: u64,
}

impl Times {
    /// All states together.
    pub fn total(&self) -> u64 {
        self.running + self.runqueue + self.throttled + self.stopped + self.frozen + self.sleeping + self.io
    }
}

impl AddAssign for Times {
    fn add_assign(&mut self, more: Self) {
        self.running += more.running;
        self.runqueue += more.runqueue;
        self.throttled += more.throttled;
        self.stopped += more.stopped;
        self.frozen += more.frozen;
        self.sleeping += more.sleeping;
        self.io += more.io;
    }
}

impl AddAssign for Queue {
    fn add_assign(&mut self, more: Self) {
        self.looks += more.looks;
        self.full_looks += more.full_looks;
        self.empty_looks += more.empty_looks;
        self.most_queued = self.most_queued.max(more.most_queued);
        self.dropped += more.dropped;
        self.bursts += more.bursts;
        self.full += more.full;
        self.pressed += more.pressed;
        self.throttled += more.throttled;
        self.dropped_while_throttled += more.dropped_while_throttled;
        self.counted += more.counted;
        self.unread += more.unread;
        self.reads += more.reads;
        self.dropped_while_counted += more.dropped_while_counted;
        self.has_batched_reads |= more.has_batched_reads;
    }
}

impl SocketWatch {
    /// Adds later looks to those at the same socket in `all`, or as another socket while there are fewer than `most`.
    pub fn add_to(all: &mut Vec<Self>, later: &Self, most: usize) {
        match all.iter().position(|own| own.inode == later.inode) {
            Some(index) => all[index].absorb(later),
            None if all.len() < most => all.push(later.clone()),
            None => {}
        }
    }

    /// About its memory.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.threads.len() * (size_of::<ThreadWatch>() + 32) + self.rivals.len() * 512
    }

    fn absorb(&mut self, later: &Self) {
        self.queue += later.queue;
        // The buffer may be enlarged to end the loss.
        if later.queue.dropped > 0 {
            self.buffer = later.buffer;
        }
        for new in &later.threads {
            match self.threads.iter_mut().find(|own| own.tid == new.tid) {
                Some(own) => own.absorb(new),
                None => self.threads.push(new.clone()),
            }
        }
        self.threads.sort_by_key(|thread| !thread.is_reader);
        self.threads.truncate(MAX_THREADS);
        for new in &later.rivals {
            match self.rivals.iter_mut().find(|own| own.labels == new.labels) {
                Some(own) => own.running += new.running,
                None => self.rivals.push(new.clone()),
            }
        }
        self.rivals.sort_by_key(|rival| Reverse(rival.running));
        self.rivals.truncate(MAX_RIVALS);
    }
}

impl ThreadWatch {
    fn absorb(&mut self, later: &Self) {
        self.is_reader |= later.is_reader;
        self.times += later.times;
        if later.times.total() > 0 {
            self.cpu = later.cpu;
        }
        self.quota = match (self.quota, later.quota) {
            (Some(own), Some(new)) => Some(Quota {
                periods: own.periods + new.periods,
                throttled_periods: own.throttled_periods + new.throttled_periods,
                ..if new.throttled_periods > 0 { new } else { own }
            }),
            (own, new) => own.or(new),
        };
    }
}
