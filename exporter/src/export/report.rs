//! A profile summed by binary and function, with callers and callees.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use super::latency::duration;
use crate::model::{Measure, Module, Profile};

/// Functions that are in less than this share of the samples are left out.
const LEAST_SHARE: f64 = 0.005;
const CALL_GRAPH_FUNCTIONS: usize = 20;
const NEIGHBOURS: usize = 8;

/// A binary's path and a function's name.
type Function<'a> = (&'a str, &'a str);

/// Samples in which something was the leaf, and in which it appeared at all.
#[derive(Clone, Copy, Default)]
struct Counts {
    own: u64,
    total: u64,
}

#[derive(Default)]
struct Totals<'a> {
    /// Whether all that is counted is nanoseconds, and not samples.
    is_time: bool,
    samples: u64,
    binaries: BTreeMap<&'a str, Counts>,
    functions: BTreeMap<Function<'a>, Counts>,
    /// From the caller to the callee.
    calls: BTreeMap<(Function<'a>, Function<'a>), u64>,
}

/// Recursion counts once in a sample.
fn count<K: Ord + Copy>(totals: &mut BTreeMap<K, Counts>, from_root: &[(K, bool)], samples: u64) {
    for key in from_root.iter().filter(|(_, shown)| *shown).map(|(key, _)| *key).collect::<BTreeSet<_>>() {
        totals.entry(key).or_default().total += samples;
    }
    if let Some((leaf, true)) = from_root.last() {
        totals.entry(*leaf).or_default().own += samples;
    }
}

fn hottest_first<K: Copy>(totals: &BTreeMap<K, Counts>) -> Vec<(K, Counts)> {
    let mut rows: Vec<_> = totals.iter().map(|(key, counts)| (*key, *counts)).collect();
    rows.sort_by_key(|(_, counts)| Reverse((counts.own, counts.total)));
    rows
}

fn label((path, function): Function<'_>) -> String {
    format!("{function}  ({})", path.rsplit('/').next().unwrap_or(path))
}

/// The report, with the binaries and functions of the modules that `shown` accepts.
pub fn encode(profile: &Profile, shown: &dyn Fn(&Module) -> bool) -> String {
    let mut totals = Totals { is_time: profile.kind.measure == Measure::ElapsedTime, ..Totals::default() };
    for sample in &profile.samples {
        let functions = sample.stack.functions_from_root();
        let functions: Vec<_> = functions
            .map(|(frame, line)| ((&*frame.module.path, &*line.function), shown(&frame.module)))
            .collect();
        let binaries: Vec<_> = functions.iter().map(|((path, _), shown)| (*path, *shown)).collect();
        totals.samples += profile.weight_of(sample);
        count(&mut totals.binaries, &binaries, profile.weight_of(sample));
        count(&mut totals.functions, &functions, profile.weight_of(sample));
        for call in functions.windows(2).map(|pair| (pair[0].0, pair[1].0)).collect::<BTreeSet<_>>() {
            *totals.calls.entry(call).or_default() += profile.weight_of(sample);
        }
    }
    let unit = if totals.is_time { "of waiting" } else { "samples" };
    let mut text =
        format!("{} {unit} in {:.1} s\n", totals.amount(totals.samples), profile.duration().as_secs_f64());
    // Writing to a string cannot fail.
    let _ = totals.write(&mut text);
    text
}

impl Totals<'_> {
    fn write(&self, out: &mut String) -> std::fmt::Result {
        let heading =
            format!("{:>8} {:>7} {:>7}", if self.is_time { "TIME" } else { "SAMPLES" }, "SELF", "TOTAL");
        writeln!(out, "\n{heading}  BINARY")?;
        for (path, counts) in hottest_first(&self.binaries) {
            writeln!(out, "{}  {path}", self.row(counts))?;
        }
        let mut functions = hottest_first(&self.functions);
        functions.retain(|(_, counts)| counts.total as f64 >= LEAST_SHARE * self.samples as f64);
        writeln!(out, "\n{heading}  FUNCTION")?;
        for &(function, counts) in &functions {
            writeln!(out, "{}  {}", self.row(counts), label(function))?;
        }
        if functions.len() < self.functions.len() {
            writeln!(
                out,
                "and {} functions that are each in under {}% of samples",
                self.functions.len() - functions.len(),
                LEAST_SHARE * 100.0
            )?;
        }
        writeln!(out, "\nCALLERS AND CALLEES")?;
        for &(function, counts) in functions.iter().take(CALL_GRAPH_FUNCTIONS) {
            writeln!(
                out,
                "\n{}  self {}, total {}",
                label(function),
                self.percent(counts.own),
                self.percent(counts.total)
            )?;
            self.write_neighbours(out, "called by", |(caller, callee)| {
                (callee == function).then_some(caller)
            })?;
            self.write_neighbours(out, "calls", |(caller, callee)| (caller == function).then_some(callee))?;
        }
        Ok(())
    }

    fn write_neighbours(
        &self,
        out: &mut String,
        relation: &str,
        other: impl for<'f> Fn((Function<'f>, Function<'f>)) -> Option<Function<'f>>,
    ) -> std::fmt::Result {
        let mut neighbours: Vec<_> = self
            .calls
            .iter()
            .filter_map(|(call, samples)| Some((Reverse(*samples), other(*call)?)))
            .collect();
        neighbours.sort();
        for (Reverse(samples), function) in neighbours.into_iter().take(NEIGHBOURS) {
            writeln!(out, "    {relation:9} {:>7}  {}", self.percent(samples), label(function))?;
        }
        Ok(())
    }

    fn row(&self, counts: Counts) -> String {
        format!(
            "{:>8} {:>7} {:>7}",
            self.amount(counts.own),
            self.percent(counts.own),
            self.percent(counts.total)
        )
    }

    fn amount(&self, samples: u64) -> String {
        if self.is_time { duration(samples as f64 / 1e9) } else { samples.to_string() }
    }

    fn percent(&self, samples: u64) -> String {
        format!("{:.1}%", 100.0 * samples as f64 / self.samples as f64)
    }
}
