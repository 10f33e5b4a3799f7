//! A profile's total over time.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    reply::Refusal,
    view::{Range, View},
};
use crate::{
    export::selector::Selector,
    model::{Labels, ProfileKind, Window, time::unix_millis},
    record::Detail,
};

const MAX_POINTS: usize = 100_000;
/// Days of stored windows can have more sets of labels than memory ever holds.
const MAX_GROUPS: usize = 16_384;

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
    let detail = if query.call_site.is_empty() { Detail::Totals } else { Detail::Stacks(query.kind) };
    let is_selected = view.filter(query.kind, query.selector);
    let mut totals = FxHashMap::<Vec<String>, u64>::default();
    for window in view.windows(query.range, detail) {
        sums(view, query, &window, &is_selected)
            .into_iter()
            .for_each(|(group, sum)| *totals.entry(group).or_default() += sum);
        if totals.len() > MAX_GROUPS {
            return Err(Refusal::too_large());
        }
    }
    let mut groups: Vec<_> = totals.into_iter().collect();
    groups.sort_unstable_by(|left, right| right.1.cmp(&left.1).then_with(|| left.0.cmp(&right.0)));
    groups.truncate(query.most);
    if groups.is_empty() {
        view.note_empty(query.kind, query.range, query.selector);
        return Ok(Vec::new());
    }

    let mut series: Vec<Series> = groups.into_iter().map(|(group, _)| (group, BTreeMap::new())).collect();
    let mut count = 0;
    for window in view.windows(query.range, detail) {
        let sums = sums(view, query, &window, &is_selected);
        for (group, points) in &mut series {
            let sum = sums.get(group).copied().unwrap_or(0) as f64;
            for (end, share) in shares(&window, unix_millis(query.range.0), query.step) {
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

fn sums(
    view: &View,
    query: &SeriesQuery,
    window: &Window,
    is_selected: &impl Fn(&Arc<Labels>) -> bool,
) -> FxHashMap<Vec<String>, u64> {
    let mut sums = FxHashMap::<Vec<&str>, u64>::default();
    let samples = window.profile(query.kind).into_iter().flat_map(|profile| &profile.samples);
    for sample in
        samples.filter(|sample| is_selected(&sample.labels) && sample.stack.begins_with(query.call_site))
    {
        let group = query.group_by.iter().map(|name| view.label(query.kind, &sample.labels, name));
        *sums.entry(group.collect()).or_default() += sample.value;
    }
    sums.into_iter().map(|(group, sum)| (group.into_iter().map(str::to_owned).collect(), sum)).collect()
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
