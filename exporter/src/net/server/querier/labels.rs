//! The calls that list what the history holds.

use std::collections::BTreeSet;

use super::{few, range, selector};
use crate::{
    export::{pprof::ProfileType, querier as wire},
    model::{Labels, ProfileKind, time::unix_millis},
    net::server::{
        remarks::Empty,
        reply::Refusal,
        view::{Range, View},
    },
};

/// What a label costs besides its text, as a message and in JSON.
const LABEL_BYTES: usize = 160;

pub fn profile_types(view: &View) -> wire::ProfileTypesResponse {
    let types = view.history.kinds().into_iter().map(|kind| {
        let ProfileType { name, sample, period } = kind.into();
        wire::ProfileType {
            id: kind.type_id.into(),
            name: name.into(),
            sample_type: sample.0.into(),
            sample_unit: sample.1.into(),
            period_type: period.0.into(),
            period_unit: period.1.into(),
        }
    });
    wire::ProfileTypesResponse { types: types.collect() }
}

pub fn profile_stats(view: &View) -> wire::ProfileStats {
    view.history.reach().map_or_else(wire::ProfileStats::default, |(oldest, newest)| wire::ProfileStats {
        data_ingested: true,
        oldest_profile_time: unix_millis(oldest),
        newest_profile_time: unix_millis(newest),
    })
}

/// Visits the label sets that any of the matchers selects.
fn visit(
    view: &View,
    matchers: &[String],
    range: Range,
    mut visitor: impl FnMut(ProfileKind, &Labels),
) -> Result<(), Refusal> {
    let mut has_any = false;
    for text in few(matchers)?.iter().map(String::as_str).chain(matchers.is_empty().then_some("")) {
        let selector = selector(text)?;
        let (mut sets, mut selected) = (0, 0);
        view.visit_label_sets(&view.history.kinds(), range, |kind, labels| {
            sets += 1;
            if selector.matches(|name| view.label(kind, labels, name)) {
                selected += 1;
                visitor(kind, labels);
            }
        });
        has_any |= selected > 0;
        let otherwise =
            || if sets > 0 { Empty::no_match("stacks", None) } else { Empty::nothing_happened("stacks") };
        view.remarks.lock().empty =
            (!has_any).then(|| Empty::unless_kept(&view.history, range).unwrap_or_else(otherwise));
    }
    Ok(())
}

fn all_names<'a>(view: &'a View, labels: &'a Labels) -> impl Iterator<Item = &'a str> {
    labels.iter().chain(view.common.iter()).map(|(name, _)| name).chain(["__name__", "__profile_type__"])
}

pub fn names(view: &View, request: wire::LabelNamesRequest) -> Result<wire::Names, Refusal> {
    let mut found = BTreeSet::new();
    visit(view, &request.matchers, range(request.start, request.end)?, |_, labels| {
        found.extend(all_names(view, labels).map(str::to_owned));
    })?;
    Ok(wire::Names { names: found.into_iter().collect() })
}

pub fn values(view: &View, request: wire::LabelValuesRequest) -> Result<wire::Names, Refusal> {
    let mut found = BTreeSet::new();
    visit(view, &request.matchers, range(request.start, request.end)?, |kind, labels| {
        found.insert(view.label(kind, labels, &request.name).to_owned());
    })?;
    Ok(wire::Names { names: found.into_iter().filter(|value| !value.is_empty()).collect() })
}

/// The distinct label sets, cut down to the names that are asked for, if any are.
pub fn series(
    view: &View,
    request: wire::SeriesRequest,
    room: usize,
) -> Result<wire::SeriesResponse, Refusal> {
    let (wanted, mut found, mut bytes) = (few(&request.label_names)?, BTreeSet::new(), 0);
    visit(view, &request.matchers, range(request.start, request.end)?, |kind, labels| {
        let names =
            all_names(view, labels).filter(|name| wanted.is_empty() || wanted.iter().any(|own| own == name));
        let set: Labels = names.map(|name| (name, view.label(kind, labels, name))).collect();
        let cost: usize = set.iter().map(|(name, value)| LABEL_BYTES + 3 * (name.len() + value.len())).sum();
        if bytes <= room && found.insert(set) {
            bytes += cost;
        }
    })?;
    if bytes > room {
        return Err(Refusal::too_large());
    }
    let sets = found.into_iter().map(|set| wire::LabelSet { labels: set.iter().map(Into::into).collect() });
    Ok(wire::SeriesResponse { labels_set: sets.collect() })
}
