//! A profile's total over time.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{
    reply::Refusal,
    view::{Range, View},
};
use crate::{
    export::{selector::Selector, time::unix_millis},
    model::{ProfileKind, Sample, Window},
};

const MAX_POINTS: usize = 100_000;

/// What to sum.
pub struct SeriesQuery<'a> {
    pub kind: ProfileKind,
    pub range: Range,
    pub selector: &'a Selector,
    /// The functions with which a stack must begin.
    pub call_site: &'a [String],
    pub group_by: &'a [String],
    /// Milliseconds between points, at least 1.
    pub step: i64,
    /// Only this many of the largest series are returned.
    pub most: usize,
}

/// The values of the `group_by` labels, and sums by the Unix millisecond at which their step ends.
pub type Series = (Vec<String>, BTreeMap<i64, f64>);

/// The series, the largest first.
pub fn select(view: &View, query: &SeriesQuery) -> Result<Vec<Series>, Refusal> {
    let windows = view.history.windows(query.range.0, query.range.1);
    let is_selected = view.filter(query.kind, query.selector);
    let sums = |window| sums(view, query, window, &is_selected);
    let mut totals = FxHashMap::<_, u64>::default();
    for (group, sum) in windows.iter().flat_map(|window| sums(window)) {
        *totals.entry(group).or_default() += sum;
    }
    let mut groups: Vec<_> = totals.into_iter().collect();
    groups.sort_unstable_by(|left, right| right.1.cmp(&left.1).then_with(|| left.0.cmp(&right.0)));
    groups.truncate(query.most);

    let mut series: Vec<Series> = groups
        .iter()
        .map(|(group, _)| (group.iter().map(|&value| value.into()).collect(), BTreeMap::new()))
        .collect();
    let mut count = 0;
    for window in &windows {
        let sums = sums(window);
        for ((group, _), (_, points)) in groups.iter().zip(&mut series) {
            let sum = sums.get(group).copied().unwrap_or(0) as f64;
            for (end, share) in shares(window, unix_millis(query.range.0), query.step) {
                *points.entry(end).or_insert_with(|| {
                    count += 1;
                    0.0
                }) += sum * share;
                if count > MAX_POINTS {
                    let advice = "raise the step, or ask for fewer series";
                    return Err(Refusal::bad_request(format!("more than {MAX_POINTS} points; {advice}")));
                }
            }
        }
    }
    Ok(series)
}

fn sums<'a>(
    view: &'a View,
    query: &SeriesQuery,
    window: &'a Window,
    is_selected: &impl Fn(&Sample) -> bool,
) -> FxHashMap<Vec<&'a str>, u64> {
    let mut sums = FxHashMap::default();
    let samples = window.profile(query.kind).into_iter().flat_map(|profile| &profile.samples);
    for sample in samples.filter(|sample| is_selected(sample) && sample.stack.begins_with(query.call_site)) {
        let group = query.group_by.iter().map(|name| view.label(query.kind, &sample.labels, name));
        *sums.entry(group.collect()).or_default() += sample.value;
    }
    sums
}

/// The ends of the steps that a window overlaps, and its share in each. Giving it all to one step
/// would draw a saw wherever the step is no multiple of the window.
pub fn shares(window: &Window, origin: i64, step: i64) -> impl Iterator<Item = (i64, f64)> + use<> {
    let start = unix_millis(window.start);
    let end = unix_millis(window.end).max(start + 1);
    let first = origin + (start - origin).div_euclid(step) * step;
    (first..end).step_by(step as usize).map(move |from| {
        let overlap = end.min(from + step) - start.max(from);
        (from + step, overlap as f64 / (end - start) as f64)
    })
}
