//! The bounded list of incidents. Each is a finding that was made while its loss went on.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::model::{Finding, Labels, Metrics};

const MAX_INCIDENTS: usize = 200;
/// Past that the smallest incident goes, but never one of this many newest.
const NEWEST: usize = 20;
/// The windows that an incident keeps whole: those of its beginning and of its end, and a margin around them.
const BEGINNING: Duration = Duration::from_secs(300);
const END: Duration = Duration::from_secs(120);
const MARGIN: Duration = Duration::from_secs(60);

/// By ID, which begins with the time.
#[derive(Default)]
pub struct Incidents {
    all: BTreeMap<String, Arc<Finding>>,
    /// Those of this run, by cause.
    counts: BTreeMap<&'static str, u64>,
    crowded_out: u64,
}

impl Incidents {
    /// Adds an incident, or brings it up to date.
    pub fn put(&mut self, incident: Finding) {
        self.all.insert(incident.id.clone(), Arc::new(incident));
        while self.all.len() > MAX_INCIDENTS {
            let smallest = self.all.values().rev().skip(NEWEST).min_by_key(|own| own.packets).cloned();
            smallest.map(|smallest| self.all.remove(&smallest.id));
            self.crowded_out += 1;
        }
    }

    /// Forgets the incidents that `keep` turns down.
    pub fn retain(&mut self, keep: impl Fn(&Finding) -> bool) {
        self.all.retain(|_, incident| keep(incident));
    }

    /// Adds to `pilotlight_incidents_total`.
    pub fn count(&mut self, cause: &'static str, incidents: u64) {
        *self.counts.entry(cause).or_default() += incidents;
    }

    /// One incident.
    pub fn get(&self, id: &str) -> Option<Arc<Finding>> {
        self.all.get(id).cloned()
    }

    /// The oldest first.
    pub fn all(&self) -> Vec<Arc<Finding>> {
        self.all.values().cloned().collect()
    }

    pub(super) fn metrics(&self, out: &mut Metrics) {
        for (cause, &count) in &self.counts {
            let help = "Losses of packets that were recorded as incidents, by their cause.";
            out.counter("pilotlight_incidents_total", help, Labels::from([("cause", *cause)]), count as f64);
        }
        out.lost("incidents", "table_full", self.crowded_out);
    }
}

/// The stretches of time whose windows belong to an incident. They may overlap.
pub fn stretches_of(incident: &Finding) -> [(SystemTime, SystemTime); 2] {
    let Finding { from, until, .. } = *incident;
    [(from - MARGIN, until.min(from + BEGINNING) + MARGIN), (from.max(until - END), until + MARGIN)]
}
