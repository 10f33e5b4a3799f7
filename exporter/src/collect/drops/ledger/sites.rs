//! What the tracepoint's counts have gained between readings.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{
    collect::drops::reading::{Site, TracedCounts},
    model::{Metrics, SeriesTable},
};

/// The pairs of a reason and a function that `/status` lists.
const MAX_FUNCTIONS: usize = 500;

/// Follows one program after another.
pub struct Sites {
    /// When the program of the last reading was loaded.
    program: Option<u64>,
    /// The packets that have been passed on, by site.
    counted: HashMap<u64, f64>,
    /// `table_full` and `nested` of that program, and of those before it. `None` until one has run.
    missed: Option<[(u64, u64); 2]>,
    /// Packets by reason and by the function that dropped them.
    functions: SeriesTable<(String, String), f64>,
}

impl Default for Sites {
    fn default() -> Self {
        Self {
            program: None,
            counted: HashMap::new(),
            missed: None,
            functions: SeriesTable::new(MAX_FUNCTIONS),
        }
    }
}

impl Sites {
    /// The sites that have dropped packets since the last reading, and how many.
    pub fn advance<'a>(&mut self, traced: Option<&'a TracedCounts>) -> Vec<(&'a Site, f64)> {
        let mut before = std::mem::take(&mut self.counted);
        let program = traced.map(|traced| traced.loaded);
        if std::mem::replace(&mut self.program, program) != program {
            before.clear();
            self.missed = self.missed.map(|missed| missed.map(|(own, earlier)| (0, own + earlier)));
        }
        let Some(traced) = traced else { return Vec::new() };
        let [table_full, nested] = self.missed.get_or_insert_default();
        (table_full.0, nested.0) = (traced.table_full, traced.nested);

        let mut new = Vec::new();
        for count in &traced.sites {
            // An estimate may fall, which a counter must not.
            let counted = before.get(&count.id).copied().unwrap_or(0.0);
            self.counted.insert(count.id, counted.max(count.packets));
            if count.packets > counted {
                let (site, packets) = (&*count.site, count.packets - counted);
                let other = |_| ("other".to_owned(), "other".to_owned());
                *self.functions.row((site.reason.clone(), site.function.clone()), other, |_| 0.0) += packets;
                new.push((site, packets));
            }
        }
        new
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
        functions.sort_by(|left, right| right.1.total_cmp(left.1));
        let rows = functions.into_iter().map(|((reason, function), packets)| {
            json!({"reason": reason, "function": function, "packets": packets.round() as u64})
        });
        rows.collect()
    }
}
