//! Counts of kernel tracepoints, with their stacks and snapshots.

mod catalog;
mod compile;
mod hook;
mod meaning;
mod naming;
mod printing;
mod selection;
mod spelled;
mod syscalls;
mod totals;
mod watch;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::json;

pub use self::{
    catalog::{Catalog, Declared, Mistake},
    meaning::Meaning,
    naming::label_names,
    selection::{Selection, some_of},
    watch::Watch,
};
use super::{Collector, Context, Settings, Status};
use crate::{
    config::events::{Event, effective},
    model::{Health, Measure, Metrics, ProfileKind, SECOND, Verdict, WindowPart},
    record::Snapshot,
};

/// Events, by stack.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "events",
    type_id: "events:events:count:events:count",
    counted: "events",
    measure: Measure::Count,
};

/// An entry that is down is tried again this often, since its module may have been loaded.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// New series are named this often, while their pods exist.
const NAMING_INTERVAL: Duration = Duration::from_secs(5);
/// A match must be noticed while the history still has the windows before it.
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(1);
/// A snapshot holds this many windows' time before the match, and as much after it.
const SNAPSHOT_WINDOWS: u32 = 3;
const MAX_SNAPSHOTS: usize = 8;
/// The mappings of a process that is not sampled are forgotten after twice this.
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(60);

/// The collector of the `events` list.
pub struct Events {
    context: Arc<Context>,
    entries: Vec<Entry>,
    /// The series that each entry may have.
    max_series: usize,
    window: Duration,
    /// What the kernel withheld from the entries that a reload removed, and what no window has of them yet.
    removed_skipped: u64,
    removed_part: WindowPart,
    /// When the mappings of the targets are next due to be read; `None` if no entry needs them.
    roll_call_at: Option<u64>,
}

struct Entry {
    config: Event,
    watch: Result<Watch, String>,
    /// When it was last tried, or refreshed.
    visited: u64,
    /// The end of its latest snapshot.
    snapshot_end: u64,
}

impl Entry {
    /// How often it is to be tried again, or refreshed though nothing reads it.
    fn visit_interval(&self) -> Option<Duration> {
        match self.watch {
            Ok(_) => (!self.config.by.is_empty()).then_some(NAMING_INTERVAL),
            Err(_) => Some(RETRY_INTERVAL),
        }
    }

    fn tick_interval(&self) -> Option<Duration> {
        if self.config.snapshot && self.watch.is_ok() {
            Some(SNAPSHOT_INTERVAL)
        } else {
            self.visit_interval()
        }
    }

    fn start(context: &Context, config: Event, max_series: usize, last_error: Option<&String>) -> Self {
        let name = config.label();
        let watch = Watch::start(context, &config, max_series).map_err(|error| format!("{error:#}"));
        match &watch {
            Ok(watch) => watch.notes.iter().for_each(|note| tracing::warn!("events {name}: {note}")),
            Err(error) if last_error != Some(error) => tracing::warn!("events {name}: {error}"),
            Err(_) => {}
        }
        Self { config, watch, visited: context.host.clock.now(), snapshot_end: 0 }
    }

    /// Takes a snapshot if the entry has matched since its latest one ended.
    fn snapshot(&mut self, context: &Context, window: Duration) {
        let Ok(watch) = &self.watch else { return };
        let Some(matched) = watch.last_match().filter(|matched| *matched > self.snapshot_end) else { return };
        let (at, reach) = (context.host.clock.wall_at(matched), window * SNAPSHOT_WINDOWS);
        self.snapshot_end = matched + reach.as_nanos() as u64;
        let snapshot = Snapshot { name: self.config.label(), at, from: at - reach, until: at + reach };
        context.recorder.history.keep(snapshot, MAX_SNAPSHOTS);
    }

    fn status(&self) -> serde_json::Value {
        let watch = self.watch.as_ref().ok();
        json!({
            "name": self.config.label(),
            "match": self.config.patterns.to_string(),
            "where": self.config.filter.as_ref().map(|filter| &filter.text),
            "up": watch.is_some(),
            "error": self.watch.as_ref().err(),
            "events": watch.map_or(0, |watch| watch.names.len()),
            "coverage": watch.map_or(0.0, |watch| watch.coverage),
            "notes": watch.map_or(&[][..], |watch| &watch.notes),
        })
    }
}

impl Collector for Events {
    const NAME: &str = "events";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    const COUNTERS: &[&str] = &[totals::METRIC];
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            entries: Vec::new(),
            max_series: 0,
            window: Duration::ZERO,
            removed_skipped: 0,
            removed_part: WindowPart::default(),
            roll_call_at: None,
        }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        let wanted = &effective(&settings.config);
        (self.max_series, self.window) = (settings.plan.event_series, settings.config.window.0);
        let mut kept = Vec::new();
        for mut entry in self.entries.drain(..) {
            let Ok(watch) = &mut entry.watch else { continue };
            // What was counted under the old limit gets its series by that limit.
            watch.refresh();
            if wanted.contains(&entry.config) {
                watch.totals.set_max_series(self.max_series);
                kept.push(entry);
            } else {
                watch.totals.close_window(&entry.config.label(), &mut self.removed_part);
                self.removed_skipped += watch.skipped;
            }
        }
        for config in wanted {
            self.entries.push(match kept.iter().position(|entry| entry.config == *config) {
                Some(index) => kept.swap_remove(index),
                None => Entry::start(&self.context, config.clone(), self.max_series, None),
            });
        }
        self.roll_call_at = Some(0);
    }

    fn tick(&mut self) -> Option<Duration> {
        let now = self.context.host.clock.now();
        for entry in &mut self.entries {
            if entry.config.snapshot {
                entry.snapshot(&self.context, self.window);
            }
            // A tick may come a moment before the interval is over.
            let waited = Duration::from_nanos(now.saturating_sub(entry.visited)) + SNAPSHOT_INTERVAL / 2;
            if entry.visit_interval().is_none_or(|interval| waited < interval) {
                continue;
            }
            entry.visited = now;
            match &mut entry.watch {
                Ok(watch) => watch.refresh(),
                Err(error) => {
                    *entry = Entry::start(&self.context, entry.config.clone(), self.max_series, Some(error));
                }
            }
        }
        if self.roll_call_at.is_some_and(|due| due <= now) {
            let mortals = self.entries.iter().flat_map(|entry| &entry.watch).find_map(Watch::mortals);
            self.roll_call_at = mortals.as_ref().map(|_| now + ROLL_CALL_INTERVAL.as_nanos() as u64 - SECOND);
            mortals.into_iter().for_each(|pids| self.context.stacks.learn_mappings(pids));
        }
        self.entries
            .iter()
            .filter_map(Entry::tick_interval)
            .chain(self.roll_call_at.map(|_| ROLL_CALL_INTERVAL))
            .min()
    }

    fn refresh(&mut self) {
        self.entries.iter_mut().flat_map(|entry| &mut entry.watch).for_each(Watch::refresh);
    }

    fn metrics(&self, out: &mut Metrics) {
        for entry in &self.entries {
            let (name, help) = (entry.config.label(), "Whether an entry of `events` is attached.");
            out.gauge("pilotlight_events_up", help, [("name", &name)].into(), entry.watch.is_ok().into());
            if let Ok(watch) = &entry.watch {
                watch.totals.metrics(&name, out);
                out.lost("events", "recursion", watch.skipped);
            }
        }
        if self.removed_skipped > 0 {
            out.lost("events", "recursion", self.removed_skipped);
        }
    }

    fn status(&self, out: &mut Status) {
        out.insert("events".into(), self.entries.iter().map(Entry::status).collect());
    }

    fn close_window(&mut self, part: &mut WindowPart) {
        part.absorb(std::mem::take(&mut self.removed_part));
        for entry in &mut self.entries {
            if let Ok(watch) = &mut entry.watch {
                watch.totals.close_window(&entry.config.label(), part);
            }
        }
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let finding = |entry: &Event| {
            let subject = format!("events {}", entry.label());
            let watch = match Watch::start(context, entry, settings.plan.event_series) {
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
        effective(&settings.config).iter().map(finding).collect()
    }
}
