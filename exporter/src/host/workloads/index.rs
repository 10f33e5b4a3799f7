//! The cgroups by id, named on demand, and when to look at the filesystem again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Workload;
use super::hierarchy::{Hierarchy, MAX_CGROUPS};
use super::naming::Resolver;

/// A walk older than this is repeated when asked, even without a sign of change.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// Samples arrive late, so a finished cgroup keeps its name for a while.
const GRACE: Duration = Duration::from_secs(30);
/// The bounds of the pause before an incomplete name is looked up again.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(60));

struct Entry {
    path: Box<str>,
    workload: Arc<Workload>,
    /// When to look up the name; `None` once it is final.
    name_due: Option<Instant>,
    first_seen: Instant,
    last_seen: Instant,
}

impl Entry {
    fn workload(&mut self, resolver: &Resolver, now: Instant) -> &Arc<Workload> {
        if self.name_due.is_some_and(|due| due <= now) {
            let naming = resolver.name(&self.path);
            let pause = ((now - self.first_seen) / 4).clamp(RETRY_PAUSE.0, RETRY_PAUSE.1);
            self.name_due = (!naming.is_final).then(|| now + pause);
            self.workload = Arc::new(naming.workload);
        }
        &self.workload
    }
}

/// What is known of the node's cgroups.
pub struct Index {
    hierarchy: Arc<Hierarchy>,
    resolver: Resolver,
    entries: FxHashMap<u64, Entry>,
    walked_at: Instant,
    /// No walk before this, so that churn cannot keep pilotlight busy.
    rest_until: Instant,
    census: Vec<u8>,
    /// Ids only grow, so an unknown one below this belongs to a cgroup that is gone.
    newest_id: u64,
}

impl Index {
    /// Walks the hierarchy.
    pub fn new(hierarchy: Arc<Hierarchy>, resolver: Resolver, now: Instant) -> Self {
        let mut index = Self {
            hierarchy,
            resolver,
            entries: FxHashMap::default(),
            walked_at: now,
            rest_until: now,
            census: Vec::new(),
            newest_id: 0,
        };
        index.walk(now);
        index.rest_until = now;
        index
    }

    /// The workload of a cgroup that exists, or did a moment ago.
    pub fn workload(&mut self, id: u64, now: Instant) -> Option<Arc<Workload>> {
        let may_exist = id > self.newest_id || self.is_stale(now);
        if !self.entries.contains_key(&id) && may_exist && now >= self.rest_until {
            self.walk(now);
            self.newest_id = self.newest_id.max(id);
        }
        Some(self.entries.get_mut(&id)?.workload(&self.resolver, now).clone())
    }

    /// The ids of the existing cgroups whose path and workload satisfy `wanted`, in order.
    pub fn select(&mut self, now: Instant, wanted: impl Fn(&str, &Workload) -> bool) -> Vec<u64> {
        self.refresh(now);
        let mut ids = Vec::new();
        for (&id, entry) in &mut self.entries {
            if entry.last_seen == self.walked_at {
                entry.workload(&self.resolver, now);
                ids.extend(wanted(&entry.path, &entry.workload).then_some(id));
            }
        }
        ids.sort_unstable();
        ids
    }

    /// The id, path and workload of each existing cgroup.
    pub fn existing(&mut self, now: Instant) -> Vec<(u64, Box<str>, Arc<Workload>)> {
        let ids = self.select(now, |_, _| true).into_iter();
        ids.map(|id| (id, self.entries[&id].path.clone(), self.entries[&id].workload.clone())).collect()
    }

    /// The cgroup that holds a process, given its path in `/proc/PID/cgroup`. That path is
    /// relative to our cgroup namespace, so only its end is certain.
    pub fn find_process(&mut self, pid: u32, path: &str, now: Instant) -> Option<u64> {
        let end = path.trim_start_matches("/..").trim_end_matches('/');
        self.refresh(now);
        let entries = self.entries.iter();
        let mut candidates: Vec<_> = entries.filter(|(_, entry)| entry.path.ends_with(end)).collect();
        candidates.sort_by_key(|(_, entry)| entry.path.len());
        let (&id, _) = match candidates[..] {
            [only] => only,
            _ => *candidates.iter().find(|(_, entry)| self.hierarchy.holds(&entry.path, pid))?,
        };
        Some(id)
    }

    fn is_stale(&self, now: Instant) -> bool {
        now - self.walked_at >= STALE_AFTER
    }

    fn refresh(&mut self, now: Instant) {
        if now >= self.rest_until && (self.is_stale(now) || self.hierarchy.census() != self.census) {
            self.walk(now);
        }
    }

    fn walk(&mut self, now: Instant) {
        let started = Instant::now();
        self.census = self.hierarchy.census();
        for (id, path) in self.hierarchy.walk() {
            self.newest_id = self.newest_id.max(id);
            let entry = self.entries.entry(id).or_insert_with(|| Entry {
                path: path.into(),
                workload: Arc::default(),
                name_due: Some(now),
                first_seen: now,
                last_seen: now,
            });
            entry.last_seen = now;
        }
        let (previous, has_room) = (self.walked_at, self.entries.len() <= MAX_CGROUPS);
        self.entries.retain(|_, entry| {
            let just_ended = entry.last_seen == previous || now - entry.last_seen < GRACE;
            entry.last_seen == now || (just_ended && has_room)
        });
        self.walked_at = now;
        self.rest_until = now + (started.elapsed() * 50).min(Duration::from_millis(500));
    }
}
