//! A walk over all threads: to find a socket's, and those that used their CPUs.

use std::{cmp::Reverse, collections::BTreeSet};

use anyhow::Result;
use pilotlight_bpf::readers::{Readers, ThreadRecord};
use rustc_hash::FxHashMap;

use crate::{
    host::workloads::Workloads,
    model::{Labels, Rival, text::printable},
};

/// The most threads whose CPU time is remembered, and the most that are kept of one walk.
const MAX_THREADS: usize = 1 << 15;
const MAX_KEPT: usize = 2048;
const MAX_RIVALS: usize = 4;

/// Remembers each thread's CPU time from one walk to the next.
#[derive(Default)]
pub struct Census {
    /// By [`ThreadRecord::id`].
    running: FxHashMap<u64, u64>,
    last_walk: u64,
}

/// What one walk found.
#[derive(Default)]
pub struct Threads {
    pub wanted: Vec<ThreadRecord>,
    /// Those that have run since the last walk, and for how long.
    active: Vec<(ThreadRecord, u64)>,
}

impl Census {
    /// Walks all threads, and keeps those that are wanted or have run.
    pub fn walk(
        &mut self,
        readers: &Readers,
        now: u64,
        wanted: impl Fn(&ThreadRecord) -> bool,
    ) -> Result<Threads> {
        let (before, mut found) = (std::mem::take(&mut self.running), Threads::default());
        let last_walk = std::mem::replace(&mut self.last_walk, now);
        for thread in readers.all_threads()? {
            let earlier = if thread.started > last_walk { Some(0) } else { before.get(&thread.id).copied() };
            let ran = earlier.map_or(0, |earlier| thread.running.saturating_sub(earlier));
            if ran > 0 && last_walk > 0 {
                found.active.push((thread, ran));
                keep_best(&mut found.active, |&(_, ran)| Reverse(ran));
            }
            if wanted(&thread) {
                found.wanted.push(thread);
                keep_best(&mut found.wanted, |thread| thread.rested);
            }
            if self.running.len() < MAX_THREADS {
                self.running.insert(thread.id, thread.running);
            }
        }
        Ok(found)
    }
}

fn keep_best<T, K: Ord>(items: &mut Vec<T>, rank: impl FnMut(&T) -> K) {
    if items.len() >= MAX_KEPT {
        items.sort_unstable_by_key(rank);
        items.truncate(MAX_KEPT / 2);
    }
}

impl Threads {
    /// The programs that ran longest on these CPUs, but for the threads that `is_own` accepts.
    pub fn rivals(
        &self,
        cpus: &BTreeSet<u32>,
        is_own: impl Fn(u64) -> bool,
        workloads: &Workloads,
    ) -> Vec<Rival> {
        let mut programs = FxHashMap::<_, (u32, u64)>::default();
        for (thread, ran) in &self.active {
            if cpus.contains(&thread.cpu.into()) && !is_own(thread.id) {
                programs.entry((thread.process_comm, thread.cgroup)).or_insert((thread.pid, 0)).1 += ran;
            }
        }
        let mut programs: Vec<_> = programs.into_iter().collect();
        programs.sort_unstable_by_key(|&(_, (_, running))| Reverse(running));
        let rival = |((comm, cgroup), (pid, running)): (([u8; 16], u64), _)| {
            let labels: Labels = workloads.of_cgroup(cgroup).labels("").with("service_name", "");
            Rival { labels: labels.with("comm", printable(&comm)), pid, running }
        };
        programs.into_iter().take(MAX_RIVALS).map(rival).collect()
    }
}
