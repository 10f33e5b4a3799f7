//! What the tracepoint's counts have gained between readings.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Value, json};

use crate::{
    collect::drops::{
        counters::{BACKLOG, COUNTED},
        reading::{Amount, Site, TracedCounts},
    },
    model::{Metrics, SeriesTable},
};

/// The pairs of a reason and a function that `/status` lists.
const MAX_FUNCTIONS: usize = 500;

/// What one site has dropped since the last reading, which may be nothing.
#[derive(Clone, Debug)]
pub struct Growth {
    pub id: u64,
    pub site: Arc<Site>,
    pub seen: Amount,
    /// The packets, with those estimated for the time that the program was detached.
    pub estimate: u64,
    /// What has been seen since the site was added.
    pub ever: Amount,
    /// The readings since it was last seen to drop; 0 if that is now.
    pub quiet: u64,
}

/// What has been passed on of one site.
#[derive(Clone, Copy)]
struct Passed {
    seen: Amount,
    estimate: u64,
    quiet: u64,
}

/// Follows one program after another.
pub struct Sites {
    /// When the program of the last reading was loaded.
    program: Option<u64>,
    /// By the site's id.
    counted: HashMap<u64, Passed>,
    /// Its `estimated` then.
    estimated: u64,
    /// `table_full` and `nested` of that program, and of those before it. `None` until one has run.
    missed: Option<[(u64, u64); 2]>,
    /// Whether drops may have gone unseen between the last two readings.
    pub has_gaps: bool,
    /// Packets by reason and by the function that dropped them.
    functions: SeriesTable<(String, String), u64>,
}

impl Default for Sites {
    fn default() -> Self {
        let functions = SeriesTable::new(MAX_FUNCTIONS);
        Self {
            program: None,
            counted: HashMap::new(),
            estimated: 0,
            missed: None,
            has_gaps: false,
            functions,
        }
    }
}

impl Sites {
    /// Every site, with its gains since the last reading.
    pub fn advance(&mut self, traced: Option<&TracedCounts>) -> Vec<Growth> {
        let mut before = std::mem::take(&mut self.counted);
        let program = traced.map(|traced| traced.loaded);
        self.has_gaps = program.is_none();
        if std::mem::replace(&mut self.program, program) != program {
            (self.has_gaps, self.estimated) = (true, 0);
            before.clear();
            self.missed = self.missed.map(|missed| missed.map(|(own, earlier)| (0, own + earlier)));
        }
        let Some(traced) = traced else { return Vec::new() };
        let [table_full, nested] = self.missed.get_or_insert_default();
        let now = (traced.estimated, traced.table_full, traced.nested);
        // Before Linux 6.0, some of the drops that have a counter have no reason.
        let lacks_reasons = COUNTED
            .iter()
            .chain([&BACKLOG])
            .any(|own| own.is_traced && !traced.reasons.contains(own.reason()));
        self.has_gaps |=
            lacks_reasons || traced.coverage < 1.0 || (self.estimated, table_full.0, nested.0) != now;
        (self.estimated, table_full.0, nested.0) = now;

        let mut all = Vec::new();
        for count in &traced.sites {
            let never = Passed { seen: Amount::default(), estimate: 0, quiet: u64::MAX };
            let last = before.get(&count.id).copied().unwrap_or(never);
            // An estimate may fall, which a counter must not.
            let estimate = (count.estimate.round() as u64).saturating_sub(last.estimate);
            let seen = Amount {
                packets: count.seen.packets.saturating_sub(last.seen.packets),
                buffers: count.seen.buffers.saturating_sub(last.seen.buffers),
            };
            let quiet = if seen.buffers > 0 { 0 } else { last.quiet.saturating_add(1) };
            self.counted
                .insert(count.id, Passed { seen: count.seen, estimate: last.estimate + estimate, quiet });
            all.push(Growth {
                id: count.id,
                site: count.site.clone(),
                seen,
                estimate,
                ever: count.seen,
                quiet,
            });
        }
        all
    }

    /// Notes packets that have been counted.
    pub fn note(&mut self, site: &Site, packets: u64) {
        if !site.function.is_empty() {
            let other = |_| ("other".to_owned(), "other".to_owned());
            *self.functions.row((site.reason.clone(), site.function.clone()), other, |_| 0) += packets;
        }
    }

    /// Adds what the programs could not count.
    pub fn metrics(&self, out: &mut Metrics) {
        for (reason, (own, earlier)) in
            ["table_full", "nested"].into_iter().zip(self.missed.into_iter().flatten())
        {
            out.lost("drops", reason, own + earlier);
        }
    }

    /// The packets that each function has dropped, the most first.
    pub fn functions(&self) -> Value {
        let mut functions: Vec<_> = self.functions.iter().collect();
        functions.sort_by_key(|&(_, packets)| std::cmp::Reverse(packets));
        let rows = functions.into_iter().map(|((reason, function), packets)| {
            json!({"reason": reason, "function": function, "packets": packets})
        });
        rows.collect()
    }
}
