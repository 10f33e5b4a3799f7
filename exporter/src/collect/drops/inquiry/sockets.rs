//! The sockets that are being watched, and the threads that may read them.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use anyhow::Result;
use pilotlight_bpf::readers::{Readers, SOCKETS, THREADS_OF_A_SOCKET, ThreadRecord};
use serde_json::{Value, json};

use super::{
    census::{Census, Threads},
    hooks::Hooks,
    schedule::Place,
    tally::{Look, QueueTally, ThreadTally, is_throttled},
};
use crate::{
    collect::{
        Context,
        drops::{
            dropped::Dropped,
            read::pace::{Pace, thread_cpu_time},
            reading::SocketCounts,
        },
    },
    model::{Buffer, SocketWatch, ThreadWatch, text::printable},
};

/// Of the sockets that share a port, as with `SO_REUSEPORT`, this many are watched.
const SOCKETS_OF_A_PLACE: usize = 4;
/// The most processes whose waits are profiled.
const MAX_PROFILED: usize = 16;

/// The programs, and the sockets in their slots.
pub struct Sockets {
    context: Arc<Context>,
    readers: Readers,
    slots: [Option<Watched>; SOCKETS],
    /// Only while a socket is watched.
    hooks: Option<Hooks>,
    census: Census,
    pace: Pace,
    /// How often a socket found no slot.
    pub unwatched: u64,
}

struct Watched {
    place: Place,
    socket: SocketCounts,
    /// The id of its first holder in our PID namespace.
    pid: u32,
    queue: QueueTally,
    /// In the order of the program's slots.
    threads: Vec<(ThreadRecord, ThreadTally)>,
    /// The threads that have read it, by [`ThreadRecord::id`].
    readers: BTreeSet<u64>,
    /// Where its threads have been since the last reading.
    cpus: BTreeSet<u32>,
}

/// Where packets were lost. A socket's losses have one place, whatever their reason and interface.
pub fn place_of(dropped: &Dropped) -> Place {
    let mut labels = dropped.labels();
    if dropped.socket.is_some() {
        labels.extend(
            ["reason", "function", "direction", "stage", "class", "interface"].map(|name| (name, "")),
        );
    }
    Place { labels, is_socket: dropped.socket.is_some() }
}

impl Sockets {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            readers: Readers::load(&context.bpf)?,
            slots: Default::default(),
            hooks: None,
            census: Census::default(),
            pace: Pace::default(),
            unwatched: 0,
            context: context.clone(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.slots.iter().all(Option::is_none)
    }

    /// Looks at each socket and thread once.
    pub fn look<'a>(&'a mut self, time: u64) {
        let counting = self.hooks.as_ref().and_then(Hooks::counting);
        if self.readers.look().is_err() {
            return;
        }
        for (slot, watched) in self.slots.iter_mut().enumerate() {
            let Some((watched, socket)) = watched.as_mut().zip(self.readers.socket(slot)) else { continue };
            let tids: Vec<_> = watched.threads.iter().map(|(record, _)| record.tid).collect();
            let is_reader =
                |record: &ThreadRecord| watched.readers.is_empty() || watched.readers.contains(&record.id);
            let looked = |(index, (record, tally)): (_, &'a mut (_, _))| {
                Some((self.readers.thread(slot, index)?, tally, is_reader(record)))
            };
            let threads: Vec<(_, &mut ThreadTally, _)> =
                watched.threads.iter_mut().enumerate().filter_map(looked).collect();
            let readers = || threads.iter().filter(|(.., is_reader)| *is_reader);
            let throttled = readers().map(|(now, tally, _)| tally.throttled_until(time, now)).max();
            let look =
                Look { time, socket, counting, is_throttled: readers().any(|(now, ..)| is_throttled(now)) };
            let is_pressed = watched.queue.add(look, throttled.unwrap_or(0));
            for (now, tally, is_reader) in threads {
                watched.cpus.extend((is_pressed && is_reader).then_some(now.cpu));
                tally.add(time, now, is_pressed);
            }
            tids.into_iter()
                .filter(|_| is_pressed)
                .for_each(|tid| self.context.stacks.marked().mark(tid, time));
        }
    }

    /// What the looks have shown since the last call.
    pub fn take(&mut self, now: u64) -> Vec<SocketWatch> {
        if self.is_empty() {
            return Vec::new();
        }
        for [id, inode] in self.readers.take_readers() {
            let watched = self.slots.iter_mut().flatten().find(|watched| watched.socket.inode == inode);
            watched.map(|watched| watched.readers.insert(id));
        }
        let found = self.walk(now);
        let watches =
            self.slots.iter_mut().flatten().filter_map(|own| own.take(&self.context, found.as_ref()));
        let watches = watches.collect();
        found.inspect(|found| self.assign_threads(found));
        watches
    }

    /// Watches the sockets whose place is due: those that are watched already, and those of new `losses`.
    pub fn choose(
        &mut self,
        now: u64,
        is_due: impl Fn(&Place) -> bool,
        losses: &[&Dropped],
        listed: &[SocketCounts],
    ) {
        for (slot, watched) in self.slots.iter_mut().enumerate() {
            let is_closed = |own: &Watched| own.queue.last.is_some() && self.readers.socket(slot).is_none();
            if watched.take_if(|own| is_closed(own) || !is_due(&own.place)).is_some() {
                self.readers.set_socket(slot, 0, 0);
                self.readers.set_threads(slot, [].iter());
            }
        }
        let mut losses: Vec<_> = losses.iter().filter(|dropped| dropped.socket.is_some()).collect();
        losses.sort_by_key(|dropped| Reverse(dropped.packets));
        let mut has_new = false;
        for (dropped, place) in losses.into_iter().map(|dropped| (dropped, place_of(dropped))) {
            for socket in sockets_of(dropped, listed).filter(|_| is_due(&place)) {
                has_new |= self.add(&place, socket);
            }
        }
        if has_new && let Some(found) = self.walk(now) {
            self.assign_threads(&found);
        }
        self.follow_with_hooks();
    }

    /// The sockets that are watched now.
    pub fn status(&self) -> Value {
        self.slots.iter().flatten().map(|watched| json!(watched.place.labels)).collect()
    }

    /// False if it is watched already, or cannot be.
    fn add(&mut self, place: &Place, socket: &SocketCounts) -> bool {
        if let Some(known) = self.slots.iter_mut().flatten().find(|own| own.socket.inode == socket.inode) {
            known.socket.holders.clone_from(&socket.holders);
            return false;
        }
        let siblings = self.slots.iter().flatten().filter(|own| own.place == *place).count();
        let free = self.slots.iter().position(Option::is_none);
        let Some(slot) = free.filter(|_| siblings < SOCKETS_OF_A_PLACE) else {
            self.unwatched += u64::from(siblings == 0);
            return false;
        };
        self.readers.set_socket(slot, socket.file, socket.inode);
        self.slots[slot] = Some(Watched {
            place: place.clone(),
            socket: socket.clone(),
            pid: 0,
            queue: QueueTally::default(),
            threads: Vec::new(),
            readers: BTreeSet::new(),
            cpus: BTreeSet::new(),
        });
        true
    }

    fn walk(&mut self, now: u64) -> Option<Threads> {
        let (began, slots) = (thread_cpu_time(), &self.slots);
        let is_wanted = |thread: &ThreadRecord| slots.iter().flatten().any(|own| own.may_read(thread));
        let found = self.pace.allows(now).then(|| self.census.walk(&self.readers, now, is_wanted))?;
        self.pace.charge(now, thread_cpu_time() - began);
        found.inspect_err(|error| tracing::warn!("drops: cannot list the threads: {error:#}")).ok()
    }

    fn assign_threads(&mut self, found: &Threads) {
        for (slot, watched) in self.slots.iter_mut().enumerate() {
            let Some(watched) = watched else { continue };
            watched.assign_threads(&found.wanted);
            self.readers.set_threads(slot, watched.threads.iter().map(|(record, _)| record));
        }
    }

    fn follow_with_hooks(&mut self) {
        let threads = || self.slots.iter().flatten().flat_map(|own| &own.threads).map(|(record, _)| record);
        if self.is_empty() {
            (self.hooks, self.census) = Default::default();
        } else if self.hooks.is_none() {
            let hooks = self.readers.hook().and_then(|hook| Hooks::start(&self.context, hook));
            self.hooks =
                hooks.inspect_err(|error| tracing::warn!("drops: cannot watch a reader: {error:#}")).ok();
        }
        let pids: BTreeSet<_> =
            threads().filter(|own| own.is_target != 0 && own.pid != 0).map(|own| own.pid).collect();
        self.hooks.iter().for_each(|hooks| hooks.watch(pids.iter().copied().take(MAX_PROFILED).collect()));
    }
}

impl Watched {
    fn may_read(&self, thread: &ThreadRecord) -> bool {
        self.socket.holders.contains(&thread.process) || self.readers.contains(&thread.id)
    }

    /// Its readers, and then the threads that ran last: one of them may have just stopped reading, or read next.
    fn assign_threads(&mut self, found: &[ThreadRecord]) {
        self.readers.retain(|id| found.iter().any(|thread| thread.id == *id));
        let mut chosen: Vec<_> = found.iter().filter(|thread| self.may_read(thread)).collect();
        let holder = chosen.iter().find(|thread| Some(&thread.process) == self.socket.holders.first());
        self.pid = holder.map_or(self.pid, |thread| thread.pid);
        let mut before = std::mem::take(&mut self.threads);
        let place = |before: &[(ThreadRecord, _)], thread: &ThreadRecord| {
            before.iter().position(|(own, _)| own.id == thread.id)
        };
        chosen.sort_by_key(|thread| {
            (!self.readers.contains(&thread.id), place(&before, thread).is_none(), thread.rested)
        });
        for &thread in chosen.into_iter().take(THREADS_OF_A_SOCKET) {
            let tally = place(&before, &thread).map(|index| before.swap_remove(index).1);
            self.threads.push((thread, tally.unwrap_or_default()));
        }
    }

    fn take(&mut self, context: &Context, found: Option<&Threads>) -> Option<SocketWatch> {
        let (queue, cpus) = (std::mem::take(&mut self.queue.sums), std::mem::take(&mut self.cpus));
        let socket = self.queue.last.filter(|_| queue.looks > 0)?.socket;
        let watch = |(record, tally): &mut (ThreadRecord, ThreadTally)| {
            let ((times, quota), &mut ThreadRecord { pid, tid, id, comm, is_target, .. }) =
                (tally.take(), record);
            let (is_reader, is_target) = (self.readers.contains(&id), is_target != 0);
            ThreadWatch {
                pid,
                tid,
                comm: printable(&comm),
                is_reader,
                is_target,
                cpu: tally.cpu,
                times,
                quota,
            }
        };
        let mut threads: Vec<_> = self.threads.iter_mut().map(watch).collect();
        let is_reader = |thread: &ThreadWatch| thread.is_reader || self.readers.is_empty();
        threads
            .retain(|own| own.is_reader || (queue.pressed > 0 && (is_reader(own) || own.times.running > 0)));
        let has_waited =
            threads.iter().any(|thread| is_reader(thread) && thread.times.runqueue > queue.pressed / 10);
        let is_own = |id| match self.readers.is_empty() {
            true => self.threads.iter().any(|(record, _)| record.id == id),
            false => self.readers.contains(&id),
        };
        let rivals =
            found.filter(|_| has_waited).map(|found| found.rivals(&cpus, is_own, &context.workloads));
        let rmem_max = || context.host.sysctl("net/core/rmem_max")?.parse().ok();
        Some(SocketWatch {
            labels: Arc::new(self.place.labels.clone()),
            inode: self.socket.inode,
            pid: self.pid,
            buffer: Buffer {
                is_listener: socket.is_listener,
                capacity: socket.capacity.into(),
                is_sized_by_program: socket.is_sized_by_program,
                system_limit: if socket.is_listener { Some(socket.somaxconn.into()) } else { rmem_max() },
            },
            queue,
            threads,
            rivals: rivals.unwrap_or_default(),
        })
    }
}

/// The sockets at which a loss may have been, the one with the most drops first.
fn sockets_of<'a>(dropped: &Dropped, listed: &'a [SocketCounts]) -> impl Iterator<Item = &'a SocketCounts> {
    let (site, owner) = (&dropped.site, dropped.socket.as_ref().and_then(|socket| socket.owner.as_ref()));
    let is_at_listener = matches!(&*site.reason, "TCP_LISTEN_OVERFLOW" | "TCP_SYN_QUEUE_FULL");
    let is_its = |socket: &&SocketCounts| {
        (socket.netns_inode, Some(socket.protocol), socket.port) == (site.inode(), site.protocol, site.port)
            && site.may_be_in(socket.netns_cookie)
            && socket.is_listening == is_at_listener
            && socket.drops > 0
            && owner.is_none_or(|owner| owner.comm == socket.owner.comm)
    };
    let mut sockets: Vec<_> = listed.iter().filter(is_its).collect();
    sockets.sort_by_key(|socket| Reverse(socket.drops));
    sockets.into_iter()
}
