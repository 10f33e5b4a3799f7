//! One entry's events while they are being counted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use pilotlight_bpf::events::{Counter, KEY_BYTES, Key, Settings, Storage};
use rustc_hash::FxHashMap;

use super::{
    compile::{ambient_key, key_field},
    plan::Plan,
};
use crate::{
    collect::{
        Context,
        budget::{Budgeted, Hook, Tally, Trap},
        stacks::{Source, Trigger},
    },
    config::events::Event,
    host::workloads::Workloads,
    model::{Labels, text::printable},
};

/// A new container's cgroup may be seen a little before its pod's name.
const NAMING_TIME: Duration = Duration::from_secs(10);
/// An entry with at most this many events shows those that have not happened too.
const MAX_EVENTS_SHOWN_AT_ZERO: usize = 32;

/// The counting of one entry. Dropping it detaches.
pub struct Watch {
    hook: Budgeted<Counts>,
    _stacks: Option<Source>,
    /// Each event's `category:name`.
    pub names: Arc<[String]>,
    /// What the user should know about selected events that are not counted.
    pub notes: Vec<String>,
}

struct Counts {
    counter: Counter,
    rows: FxHashMap<Key, Row>,
    max_rows: usize,
    /// The entry's part of `limits.series`. Rows past it are folded into one series.
    room: usize,
    /// What folded rows had counted when they expired.
    expired_overflow: f64,
    naming: Naming,
}

struct Row {
    labels: Labels,
    folded: bool,
    raw: u64,
    tally: Tally,
    first_seen: Instant,
    changed: Instant,
}

/// Turns keys into labels.
struct Naming {
    events: Arc<[String]>,
    by: Vec<String>,
    /// By event, how each key is stored.
    storage: Vec<Vec<Storage>>,
    workloads: Arc<Workloads>,
}

fn overflow() -> Labels {
    Labels::from([("overflow", "true")])
}

fn some_of(names: &[String]) -> String {
    match names {
        [first, second, third, _, ..] => format!("{first}, {second}, {third} and {} more", names.len() - 3),
        _ => names.join(", "),
    }
}

impl Watch {
    /// Loads and attaches the programs, under the budget.
    pub fn start(context: &Context, entry: &Event, plan: Plan) -> Result<Self> {
        let names: Arc<[String]> = plan.names.into();
        let stacks = entry.stacks.then(|| {
            let names = names.clone();
            context.stacks.register(
                super::PROFILE,
                Trigger::Event,
                Some(Box::new(move |occurrence, labels| {
                    labels
                        .set("event", names.get(occurrence.detail[0] as usize).cloned().unwrap_or_default());
                })),
            )
        });
        let storage = plan.events.iter().map(|(_, rule)| rule.keys.iter().map(|key| key.storage).collect());
        let (by, workloads) = (entry.by.clone(), context.workloads.clone());
        let naming = Naming { events: names.clone(), by, storage: storage.collect(), workloads };
        let settings = Settings {
            events: plan.events,
            globs: plan.globs,
            max_rows: entry.max_series.0,
            stack_source: stacks.as_ref().map(Source::id),
            note_time: entry.snapshot,
        };
        let (counter, refused) = Counter::load(&context.bpf, &settings)?;

        let mut notes = Vec::new();
        if !plan.left_out.is_empty() {
            notes.push(format!(
                "left out, since `where` or `by` does not fit them: {}",
                some_of(&plan.left_out)
            ));
        }
        if let Some((_, cause)) = refused.first() {
            let events: Vec<_> = refused.iter().map(|(index, _)| names[*index].clone()).collect();
            let note = format!("the kernel refused {}: {cause}", some_of(&events));
            if refused.len() == names.len() {
                bail!(note);
            }
            notes.push(note);
        }
        let (rows, max_rows) = (FxHashMap::default(), entry.max_series.0 as usize);
        let counts = Counts { counter, rows, max_rows, room: usize::MAX, expired_overflow: 0.0, naming };
        let hook = context.budget.add("events", &entry.label(), counts)?;
        Ok(Self { hook, _stacks: stacks, names, notes })
    }

    /// The counts, by their `event` and `by` labels. They are estimates once the budget has stepped in.
    pub fn counts(&self) -> BTreeMap<Labels, f64> {
        self.hook.with(|counts, scale| {
            counts.refresh();
            let mut totals = BTreeMap::new();
            if counts.naming.by.is_empty() && self.names.len() <= MAX_EVENTS_SHOWN_AT_ZERO.min(counts.room) {
                totals.extend(self.names.iter().map(|name| (Labels::from([("event", name)]), 0.0)));
            }
            if counts.expired_overflow > 0.0 {
                totals.insert(overflow(), counts.expired_overflow);
            }
            for row in counts.rows.values() {
                *totals.entry(row.labels.clone()).or_default() += row.tally.read(row.raw, scale);
            }
            totals.values_mut().for_each(|total: &mut f64| *total = total.round());
            totals
        })
    }

    /// Names new series while their pods exist. If few rows are free, frees those of the series that
    /// have not changed for `idle`.
    pub fn tidy(&self, idle: Duration) {
        self.hook.with(|counts, scale| {
            counts.refresh();
            let Counts { counter, rows, max_rows, room, expired_overflow, .. } = counts;
            if rows.len() * 4 < *max_rows.min(room) * 3 {
                return;
            }
            // The rows of one series go together, or its total would fall.
            let live = rows.values().filter(|row| row.changed.elapsed() < idle);
            let live: BTreeSet<_> = live.map(|row| row.labels.clone()).collect();
            let is_idle = |row: &Row| {
                if row.folded { row.changed.elapsed() >= idle } else { !live.contains(&row.labels) }
            };
            for (key, row) in rows.extract_if(|key, row| !key.parts.is_empty() && is_idle(row)) {
                counter.forget(&key);
                *expired_overflow += if row.folded { row.tally.read(row.raw, scale) } else { 0.0 };
            }
        });
    }

    /// Folds new series into one once there are this many.
    pub fn limit_series(&self, room: usize) {
        self.hook.with(|counts, _| counts.room = room);
    }

    /// The monotonic clock at the latest match, for an entry with `snapshot`.
    pub fn last_match(&self) -> Option<Duration> {
        let nanoseconds = self.hook.with(|counts, _| counts.counter.last_match());
        (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds))
    }

    /// Events that the kernel withheld because another BPF program was running.
    pub fn skipped(&self) -> u64 {
        self.hook.with(|counts, _| counts.counter.skipped())
    }

    /// The share of the time that the events are counted now.
    pub fn coverage(&self) -> f64 {
        self.hook.coverage()
    }

    /// Whether the counts are estimates.
    pub fn was_limited(&self) -> bool {
        self.hook.was_limited()
    }
}

impl Counts {
    fn refresh(&mut self) {
        let now = Instant::now();
        let mut named = self.rows.values().filter(|row| !row.folded).count();
        for (key, raw) in self.counter.counts() {
            let row = self.rows.entry(key.clone()).or_insert_with(|| {
                let folded = named >= self.room;
                named += 1;
                Row {
                    labels: overflow(),
                    folded,
                    raw,
                    tally: Tally::default(),
                    first_seen: now,
                    changed: now,
                }
            });
            let awaits_pod = row.labels.get("pod").is_empty() && now < row.first_seen + NAMING_TIME;
            if !row.folded && awaits_pod {
                row.labels = self.naming.labels(&key);
            }
            if row.raw != raw {
                (row.raw, row.changed) = (raw, now);
            }
        }
    }
}

impl Hook for Counts {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.counter.calls_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.counter.attach().inspect_err(|_| self.counter.detach())
    }

    fn detach(&mut self) {
        self.counter.detach();
    }

    fn settle(&mut self, scale: f64) {
        self.refresh();
        self.rows.values_mut().for_each(|row| row.tally.settle(row.raw, scale));
    }
}

/// The labels that a key of `by` makes.
pub fn label_names(key: &str) -> Vec<String> {
    match ambient_key(key) {
        Some(Storage::Cgroup) => vec!["namespace".into(), "pod".into()],
        Some(_) => vec![key.into()],
        None => vec![format!("field_{}", key_field(key))],
    }
}

impl Naming {
    fn labels(&self, key: &Key) -> Labels {
        let mut labels = Labels::from([("event", &self.events[key.event])]);
        if key.parts.len() < self.by.len() {
            labels.set("overflow", "true");
        }
        for ((name, &storage), part) in self.by.iter().zip(&self.storage[key.event]).zip(&key.parts) {
            labels.extend(label_names(name).into_iter().zip(self.values(storage, part)));
        }
        labels
    }

    fn values(&self, storage: Storage, part: &[u8; KEY_BYTES]) -> Vec<String> {
        let number = u64::from_ne_bytes(part.as_chunks().0[0]);
        match storage {
            Storage::Cgroup if number == 0 => Vec::new(),
            Storage::Cgroup => {
                let place = self.workloads.of_cgroup(number);
                vec![place.namespace.clone(), place.pod.clone()]
            }
            Storage::Comm if number == 0 => vec!["[interrupt]".into()],
            Storage::Signed => vec![(number as i64).to_string()],
            _ if storage.is_text() => vec![printable(part)],
            _ => vec![number.to_string()],
        }
    }
}
