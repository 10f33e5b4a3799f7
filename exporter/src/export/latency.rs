//! The result of `pilotlight latency`, as text or JSON.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Write, time::Duration};

use serde_json::{Value, json};

use super::folded;
use crate::model::{Histogram, Labels, Latency, Profile};

const BAR_WIDTH: u64 = 40;
const SLOW_STACKS_SHOWN: usize = 10;

/// One function's calls over one run.
pub struct Report<'a> {
    pub function: &'a str,
    pub symbols: &'a [String],
    pub mechanism: &'a str,
    pub elapsed: Duration,
    pub calls: u64,
    /// Those that had not ended by the end of the run.
    pub in_progress: u64,
    pub is_split: bool,
    /// The timed calls whose time ends at a jump out of the function, and their share.
    pub partial: (u64, f64),
    pub estimated: bool,
    /// Why calls may be missing that no count shows.
    pub warnings: &'a [String],
    /// The calls that are in no histogram, by reason.
    pub lost: &'a [(&'static str, u64)],
    pub total: &'a Histogram,
    /// The histograms and the longest calls, by their labels.
    pub series: &'a BTreeMap<Labels, Histogram>,
    pub longest: &'a BTreeMap<Labels, Duration>,
    pub slow: Option<&'a Profile>,
}

/// A histogram's figures, in seconds; `None` without a call.
struct Summary<'a> {
    histogram: &'a Histogram,
    figures: [(&'static str, Option<f64>); 4],
}

impl<'a> Summary<'a> {
    fn of(histogram: &'a Histogram, longest: Option<&Duration>) -> Self {
        let max = longest.filter(|_| histogram.count() > 0).map(Duration::as_secs_f64);
        let quantile = |quantile| Some(histogram.quantile(quantile)?.min(max?));
        let mean = max.map(|_| histogram.sum / histogram.count() as f64);
        Self {
            histogram,
            figures: [("mean", mean), ("p50", quantile(0.5)), ("p99", quantile(0.99)), ("max", max)],
        }
    }

    fn text(&self, out: &mut String) {
        let doublings = Latency::between("".into(), &Histogram::default(), self.histogram).buckets;
        let most = doublings.iter().map(|(_, count)| *count).max().unwrap_or(1);
        let (first, last) =
            doublings.first().zip(doublings.last()).map_or((1, 0), |(first, last)| (first.0, last.0));
        for power in first..=last {
            let count = doublings.iter().find(|(own, _)| *own == power).map_or(0, |(_, count)| *count);
            let index = i32::from(power) * Histogram::PER_DOUBLING;
            let bound = |index| duration(Histogram::upper_bound(index));
            let from = if index <= Histogram::ZERO_BUCKET {
                "0".into()
            } else {
                bound(index - Histogram::PER_DOUBLING)
            };
            let to = if power >= 8 { "inf".into() } else { bound(index) };
            let bar = "#".repeat((count * BAR_WIDTH).div_ceil(most) as usize);
            let _ = writeln!(out, "{}", format!("{from:>9} - {to:<9}{count:>10}  {bar}").trim_end());
        }
        let _ = write!(out, "count {}", self.histogram.count());
        for (name, seconds) in self.figures {
            let _ = write!(out, "  {name} {}", seconds.map_or("-".into(), duration));
        }
        out.push('\n');
    }

    fn json(&self) -> Value {
        let bucket =
            |(&index, count)| json!({"le_ns": nanoseconds(Histogram::upper_bound(index)), "count": count});
        let buckets: Vec<_> = self.histogram.buckets.iter().map(bucket).collect();
        let mut out = json!({"count": self.histogram.count(), "sum_ns": nanoseconds(self.histogram.sum), "buckets": buckets});
        for (name, seconds) in self.figures {
            out[format!("{name}_ns")] = json!(seconds.and_then(nanoseconds));
        }
        out
    }
}

impl Report<'_> {
    /// For a terminal: a row for each doubling, then the figures.
    pub fn text(&self) -> String {
        let about = if self.estimated { "about " } else { "" };
        let (calls, elapsed) = (self.calls, duration(self.elapsed.as_secs_f64()));
        let mut out = format!("{} ({}): {about}{calls} calls in {elapsed}\n", self.function, self.mechanism);
        if self.symbols != [self.function] {
            let _ = writeln!(out, "symbols: {}", self.symbols.join(", "));
        }
        for (reason, count) in self.lost.iter().filter(|(_, count)| *count > 0) {
            let _ = writeln!(out, "not timed: {count} ({})", reason.replace('_', " "));
        }
        if self.in_progress > 0 {
            let _ = writeln!(out, "not timed: {} (still in progress)", self.in_progress);
        }
        if let (calls @ 1.., share) = self.partial {
            let _ = writeln!(out, "timed only up to a jump: {calls} ({:.1}%)", 100.0 * share);
        }
        out.extend(self.warnings.iter().map(|warning| format!("warning: {warning}\n")));
        let parts = self.parts();
        if self.is_split && parts.is_empty() && self.total.count() > 0 {
            out.push_str("no call had a value for --by that could be read\n");
        }
        for (labels, summary) in &parts {
            let pairs: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
            let _ =
                writeln!(out, "\n{}", if pairs.is_empty() { "(no value)".into() } else { pairs.join(" ") });
            summary.text(&mut out);
        }
        out.push_str(if parts.is_empty() { "\n" } else { "\nall\n" });
        self.whole().text(&mut out);
        for (stack, nanoseconds) in self.slow_stacks().into_iter().take(SLOW_STACKS_SHOWN) {
            let _ = writeln!(out, "\n{} in slow calls at", duration(nanoseconds as f64 / 1e9));
            stack.rsplit(';').for_each(|frame| out.extend(["    ", frame, "\n"]));
        }
        out
    }

    /// For scripts, with every bucket.
    pub fn json(&self) -> Value {
        let with = |mut object: Value, more: Value| {
            object
                .as_object_mut()
                .into_iter()
                .zip(more.as_object())
                .for_each(|(own, more)| own.extend(more.clone()));
            object
        };
        let part = |(labels, summary): &(&Labels, Summary<'_>)| {
            with(summary.json(), json!({"labels": labels.iter().collect::<BTreeMap<_, _>>()}))
        };
        let stack = |(stack, nanoseconds)| json!({"stack": stack, "ns": nanoseconds});
        let about = json!({
            "function": self.function,
            "symbols": self.symbols,
            "mechanism": self.mechanism,
            "elapsed_ns": self.elapsed.as_nanos() as u64,
            "calls": self.calls,
            "in_progress": self.in_progress,
            "partial": self.partial.0,
            "partial_share": self.partial.1,
            "estimated": self.estimated,
            "warnings": self.warnings,
            "lost": self.lost.iter().copied().collect::<BTreeMap<_, _>>(),
            "series": self.parts().iter().map(part).collect::<Value>(),
            "slow": self.slow_stacks().into_iter().map(stack).collect::<Value>(),
        });
        with(about, self.whole().json())
    }

    fn whole(&self) -> Summary<'_> {
        Summary::of(self.total, self.longest.values().max())
    }

    /// The series, the busiest first; none if the probe is not split.
    fn parts(&self) -> Vec<(&Labels, Summary<'_>)> {
        if self.series.keys().all(Labels::is_empty) {
            return Vec::new();
        }
        let summary = |(labels, histogram)| (labels, Summary::of(histogram, self.longest.get(labels)));
        let mut parts: Vec<_> = self.series.iter().map(summary).collect();
        parts.sort_by_key(|(_, summary)| Reverse(summary.histogram.count()));
        parts
    }

    /// Folded stacks with their nanoseconds, the heaviest first.
    fn slow_stacks(&self) -> Vec<(String, u64)> {
        let folded = self.slow.map(folded::encode).unwrap_or_default();
        let parse = |line: &str| {
            line.rsplit_once(' ').and_then(|(stack, weight)| Some((stack.to_owned(), weight.parse().ok()?)))
        };
        let mut stacks: Vec<_> = folded.lines().filter_map(parse).collect();
        stacks.sort_by_key(|(_, nanoseconds)| Reverse(*nanoseconds));
        stacks
    }
}

/// `None` for an infinite bound.
fn nanoseconds(seconds: f64) -> Option<u64> {
    seconds.is_finite().then(|| (seconds * 1e9).round() as u64)
}

/// Three digits and a unit.
pub(super) fn duration(seconds: f64) -> String {
    let units = [(1e9, "ns"), (1e6, "us"), (1e3, "ms")];
    let (factor, unit) = units.into_iter().find(|(factor, _)| seconds * factor < 999.5).unwrap_or((1.0, "s"));
    let value = seconds * factor;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

#[cfg(test)]
mod tests {
    use super::duration;

    #[test]
    fn a_duration_has_three_digits_in_the_largest_unit_that_fits() {
        assert_eq!(
            [61e-9, 999.7e-9, 0.012_34, 181.0].map(duration),
            ["61.0 ns", "1.00 us", "12.3 ms", "181 s"]
        );
    }
}
