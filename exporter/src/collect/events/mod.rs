//! Counts of kernel tracepoints, with their stacks and snapshots.

mod catalog;
mod compile;
mod plan;
mod watch;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use nix::time::ClockId;
use parking_lot::Mutex;
use serde_json::json;

pub use self::{
    catalog::{Catalog, Mistake},
    plan::Plan,
    watch::{Watch, label_names},
};
use super::{Collector, Context, Settings, Status};
use crate::model::{Health, Measure, ProfileKind, Verdict};
use crate::{config::events::Event, model::Metrics, record::Snapshot};

/// Events, by stack.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "events",
    type_id: "events:events:count:events:count",
    counted: "events",
    measure: Measure::Count,
};

/// An entry that is down is tried again this often, since its module may have been loaded.
const RETRY: Duration = Duration::from_secs(30);
const TIDY: Duration = Duration::from_secs(5);
const SERIES_IDLE: Duration = Duration::from_secs(600);
/// A snapshot holds this many windows' time before the match, and as much after it.
const SNAPSHOT_WINDOWS: u32 = 3;
const MAX_SNAPSHOTS: usize = 8;
/// The entries share one in this many of `limits.series`, evenly.
const SERIES_SHARE: usize = 5;

/// The collector of the `events` list.
pub struct Events {
    context: Arc<Context>,
    entries: Mutex<Vec<Arc<Entry>>>,
    /// The series that each entry may have.
    room: AtomicUsize,
}

struct Entry {
    config: Event,
    window: Duration,
    watch: Result<Watch, String>,
    /// When it was last tried, or tidied.
    visited: Mutex<Instant>,
    /// The monotonic clock at the end of its latest snapshot.
    snapshot_end: Mutex<Duration>,
}

fn start_watch(context: &Context, config: &Event) -> Result<Watch> {
    Watch::start(context, config, Plan::of(config, &Catalog::open()?)?)
}

impl Events {
    fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.lock().clone()
    }

    fn start(&self, config: &Event, window: Duration, last_error: Option<&String>) -> Arc<Entry> {
        let (name, watch) =
            (config.label(), start_watch(&self.context, config).map_err(|error| format!("{error:#}")));
        match &watch {
            Ok(watch) => {
                watch.limit_series(self.room.load(Relaxed));
                watch.notes.iter().for_each(|note| tracing::warn!("events {name}: {note}"));
            }
            Err(error) if last_error != Some(error) => tracing::warn!("events {name}: {error}"),
            Err(_) => {}
        }
        let visited = Mutex::new(Instant::now());
        Arc::new(Entry { config: config.clone(), window, watch, visited, snapshot_end: Mutex::default() })
    }

    /// Takes a snapshot if the entry has matched since its latest one ended.
    fn snapshot(&self, entry: &Entry, watch: &Watch) {
        let mut end = entry.snapshot_end.lock();
        let Some(matched) = watch.last_match().filter(|matched| *matched > *end) else { return };
        let now = ClockId::CLOCK_MONOTONIC.now().map_or(matched, Duration::from);
        let (at, reach) = (SystemTime::now() - now.saturating_sub(matched), entry.window * SNAPSHOT_WINDOWS);
        *end = matched + reach;
        let snapshot = Snapshot { name: entry.config.label(), at, from: at - reach, until: at + reach };
        self.context.recorder.history.keep(snapshot, MAX_SNAPSHOTS);
    }
}

impl Collector for Events {
    const NAME: &str = "events";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        Self { context, entries: Mutex::default(), room: AtomicUsize::default() }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> anyhow::Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        let config = &settings.config;
        let (before, window) = (self.entries(), config.window.0);
        let entry = |wanted: &Event| {
            let same = |old: &&Arc<Entry>| old.config == *wanted && old.window == window && old.watch.is_ok();
            before.iter().find(same).cloned().unwrap_or_else(|| self.start(wanted, window, None))
        };
        self.room.store(config.limits.series.0 as usize / SERIES_SHARE / config.events.len().max(1), Relaxed);
        let after = config.events.iter().map(entry).collect();
        *self.entries.lock() = after;
    }

    fn tick(&mut self) -> Option<std::time::Duration> {
        for (index, entry) in self.entries().into_iter().enumerate() {
            let waited = entry.visited.lock().elapsed();
            match &entry.watch {
                Ok(watch) => {
                    if entry.config.snapshot {
                        self.snapshot(&entry, watch);
                    }
                    if !entry.config.by.is_empty() && waited >= TIDY {
                        watch.tidy(SERIES_IDLE);
                        *entry.visited.lock() = Instant::now();
                    }
                }
                Err(error) if waited >= RETRY => {
                    let again = self.start(&entry.config, entry.window, Some(error));
                    self.entries.lock()[index] = again;
                }
                Err(_) => {}
            }
        }
        Some(std::time::Duration::from_secs(1))
    }

    fn metrics(&self, out: &mut Metrics) {
        for entry in self.entries() {
            let name = entry.config.label();
            let help = "Whether an entry of `events` is attached.";
            out.gauge(
                "pilotlight_events_up",
                help,
                [("name", &name)].into(),
                u8::from(entry.watch.is_ok()).into(),
            );
            let Ok(watch) = &entry.watch else { continue };
            watch.limit_series(self.room.load(Relaxed));
            for (labels, count) in watch.counts() {
                out.counter("pilotlight_events_total", "Kernel events.", labels.with("name", &name), count);
            }
            out.lost("events", "recursion", watch.skipped());
        }
    }

    fn status(&self, out: &mut Status) {
        let describe = |entry: Arc<Entry>| {
            let watch = entry.watch.as_ref().ok();
            json!({
                "name": entry.config.label(),
                "match": entry.config.patterns.to_string(),
                "where": entry.config.filter.as_ref().map(|filter| &filter.text),
                "up": watch.is_some(),
                "error": entry.watch.as_ref().err(),
                "events": watch.map_or(0, |watch| watch.names.len()),
                "coverage": watch.map_or(0.0, Watch::coverage),
                "notes": watch.map_or(&[][..], |watch| &watch.notes),
            })
        };
        out.insert("events".into(), self.entries().into_iter().map(describe).collect());
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let config = &settings.config;
        let finding = |entry: &Event| {
            let subject = format!("events {}", entry.label());
            let watch = match start_watch(context, entry) {
                Ok(watch) => watch,
                Err(error) => return Health::new(Verdict::Fails, subject, format!("{error:#}")),
            };
            let counted = match &*watch.names {
                [only] => format!("counts {only}"),
                names => format!("counts {} events", names.len()),
            };
            let verdict = if watch.notes.is_empty() { Verdict::Works } else { Verdict::Limited };
            Health::new(verdict, subject, [&[counted], &watch.notes[..]].concat().join("; "))
        };
        config.events.iter().map(finding).collect()
    }
}
