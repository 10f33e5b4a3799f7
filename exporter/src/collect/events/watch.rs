//! One entry's events while they are being counted.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, bail};
use pilotlight_bpf::{
    accounts::Accounts,
    events::{Counter, Settings},
};

use super::{
    Catalog, PROFILE,
    hook::Counting,
    naming::Naming,
    selection::{Selection, some_of},
    totals::Totals,
};
use crate::{
    collect::{
        Context,
        budget::Budgeted,
        stacks::{Occurrence, Source, Trigger},
    },
    config::events::Event,
    model::{Clock, Labels},
    symbols::CodeNames,
};

/// An entry with at most this many events shows those that have not happened too.
const MAX_EVENTS_SHOWN_AT_ZERO: usize = 32;

/// The event at which a process is dealt a fatal signal.
const LAST_EVENT: &str = "signal:signal_deliver";

/// The counting of one entry. Dropping it detaches.
pub struct Watch {
    hook: Budgeted<Counting>,
    _stacks: Option<Source>,
    /// Lists the targets, if their stacks may come as they die.
    roll_call: Option<Accounts>,
    clock: Arc<dyn Clock>,
    /// Each event's `category:name`.
    pub names: Arc<[String]>,
    /// What the user should know about selected events that are not counted.
    pub notes: Vec<String>,
    /// This and the rest are as of the last refresh.
    pub totals: Totals,
    /// Events that the kernel withheld because another BPF program was running.
    pub skipped: u64,
    /// The share of the time that the events are counted.
    pub coverage: f64,
}

fn register_stacks(context: &Context, names: Arc<[String]>) -> Source {
    let describe = move |occurrence: &Occurrence, labels: &mut Labels| {
        labels.set("event", names.get(occurrence.detail[0] as usize).cloned().unwrap_or_default());
    };
    context.stacks.register(PROFILE, Trigger::Event, Some(Box::new(describe)))
}

impl Watch {
    /// Loads and attaches the programs, under the budget. Past `max_series`, new series fold into one.
    pub fn start(context: &Context, entry: &Event, max_series: usize) -> Result<Self> {
        let selection = Selection::of(entry, &Catalog::open()?, &context.host)?;
        let (mut notes, Selection { names, events, globs, meanings, .. }) = (selection.notes(), selection);
        let names: Arc<[String]> = names.into();
        let stacks = entry.stacks.then(|| register_stacks(context, names.clone()));
        let sees_deaths = entry.stacks && names.iter().any(|name| name == LAST_EVENT);
        let roll_call = sees_deaths.then(|| Accounts::load(&context.bpf, false)).transpose()?;
        let keys = events
            .iter()
            .zip(meanings)
            .map(|((_, rule), meanings)| rule.keys.iter().copied().zip(meanings).collect());
        let (by, workloads, code) =
            (entry.by.clone(), context.workloads.clone(), CodeNames::new(&context.host));
        let naming = Naming { events: names.clone(), by, keys: keys.collect(), workloads, code };
        let settings = Settings {
            events,
            globs,
            max_rows: entry.max_series.0,
            stack_source: stacks.as_ref().map(Source::id),
            note_time: entry.snapshot,
        };
        let (counter, refused) = Counter::load(&context.bpf, &settings)?;

        if let Some((_, cause)) = refused.first() {
            let events: Vec<_> = refused.iter().map(|(index, _)| names[*index].clone()).collect();
            let note = format!("the kernel refused {}: {cause}", some_of(&events));
            if refused.len() == names.len() {
                bail!(note);
            }
            notes.push(note);
        }
        let mut totals = Totals::new(max_series);
        if entry.by.is_empty() && names.len() <= MAX_EVENTS_SHOWN_AT_ZERO.min(max_series) {
            names.iter().for_each(|name| totals.add(Labels::from([("event", name)]), 0.0, 0));
        }
        let counting = Counting::new(counter, naming, entry.max_series.0 as usize);
        let (hook, clock) =
            (context.budget.add("events", &entry.label(), counting)?, context.host.clock.clone());
        Ok(Self { hook, _stacks: stacks, roll_call, clock, names, notes, totals, skipped: 0, coverage: 1.0 })
    }

    /// Takes in the kernel's counts. They stay as they were while the budget is slow to detach the events.
    pub fn refresh(&mut self) {
        let read = |counting: &mut Counting, scale| counting.read(scale, self.clock.now(), &mut self.totals);
        self.skipped = self.hook.try_with(read).unwrap_or(self.skipped);
        self.coverage = self.hook.coverage();
    }

    /// Takes in the kernel's counts, however long it has to wait for them.
    pub fn finish(&mut self) {
        self.skipped =
            self.hook.with(|counting, scale| counting.read(scale, self.clock.now(), &mut self.totals));
    }

    /// The processes whose mappings must be known beforehand, since they are gone by the time that the stack is
    /// unwound; `None` if the entry has no such stacks.
    pub(super) fn mortals(&self) -> Option<BTreeSet<u32>> {
        let threads = self.roll_call.as_ref()?.threads().into_iter().flatten();
        Some(threads.filter_map(|thread| Some(thread.owner?.pid)).collect())
    }

    /// When an entry with `snapshot` last matched; 0 if never, and `None` while the budget is busy with it.
    pub(super) fn last_match(&self) -> Option<u64> {
        self.hook.try_with(|counting, _| counting.counter.last_match())
    }

    /// Whether the counts are estimates.
    pub fn was_limited(&self) -> bool {
        self.hook.was_limited()
    }
}
