//! The calls of Pyroscope's `querier.v1.QuerierService` that Grafana's data source makes.

use std::{collections::BTreeSet, time::SystemTime};

use hyper::StatusCode;
use prost::Message;
use rustc_hash::FxHashSet;

use super::{
    reply::Refusal,
    series::{self, SeriesQuery},
    view::{Range, View},
};
use crate::{
    export::{
        pprof::ProfileType,
        querier::{self as wire, flame_graph},
        selector::Selector,
        time::from_unix_millis,
        tree::{Node, call_tree_within},
    },
    model::{Labels, ProfileKind},
};

pub const PREFIX: &str = "/querier.v1.QuerierService/";
pub const CONTENT_TYPE: &str = "application/proto";

/// As in Pyroscope.
const DEFAULT_NODES: usize = 8192;
const MAX_NODES: usize = 32_768;
const MAX_SERIES: usize = 256;
/// The most selectors, or labels to group by, in one request.
const MAX_TERMS: usize = 16;

/// The encoded response to one call. A flame graph is pruned to fit in `room` bytes.
pub fn call(view: &View, method: &str, request: &[u8], room: usize) -> Result<Vec<u8>, Refusal> {
    Ok(match method {
        "ProfileTypes" => profile_types(view).encode_to_vec(),
        "LabelNames" => label_names(view, decode(request)?)?.encode_to_vec(),
        "LabelValues" => label_values(view, decode(request)?)?.encode_to_vec(),
        "SelectSeries" => select_series(view, decode(request)?)?.encode_to_vec(),
        "SelectMergeStacktraces" => merge_stacks(view, decode(request)?, room)?.encode_to_vec(),
        _ => {
            let served = "ProfileTypes, LabelNames, LabelValues, SelectSeries and SelectMergeStacktraces";
            return Err(Refusal::new(
                StatusCode::NOT_IMPLEMENTED,
                format!("pilotlight serves only {served}"),
            ));
        }
    })
}

fn decode<M: Message + Default>(request: &[u8]) -> Result<M, Refusal> {
    M::decode(request).map_err(|error| Refusal::bad_request(error.to_string()))
}

fn kind(view: &View, type_id: &str) -> Result<ProfileKind, Refusal> {
    let wanted = type_id.strip_suffix(":delta").unwrap_or(type_id);
    view.history.kinds().into_iter().find(|kind| kind.type_id == wanted).ok_or_else(|| {
        let known = view.history.kinds().iter().map(|kind| kind.type_id).collect::<Vec<_>>().join(", ");
        Refusal::bad_request(format!("no profile type {type_id:?}; there are {known}"))
    })
}

fn selector(text: &str) -> Result<Selector, Refusal> {
    text.parse().map_err(Refusal::bad_request)
}

fn few(terms: &[String]) -> Result<&[String], Refusal> {
    if terms.len() > MAX_TERMS {
        return Err(Refusal::bad_request(format!("more than {MAX_TERMS} selectors or labels")));
    }
    Ok(terms)
}

/// Label look-ups may leave the times out, to mean all that is kept.
fn range(start: i64, end: i64) -> Result<Range, Refusal> {
    match end {
        0 => Ok((from_unix_millis(start), SystemTime::now())),
        _ if start > end => Err(Refusal::bad_request("start is after end")),
        _ => Ok((from_unix_millis(start), from_unix_millis(end))),
    }
}

fn profile_types(view: &View) -> wire::ProfileTypesResponse {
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

/// What `pick` finds in the label sets that any of the matchers selects.
fn gather(
    view: &View,
    matchers: &[String],
    range: Range,
    pick: impl Fn(ProfileKind, &Labels, &mut BTreeSet<String>),
) -> Result<wire::Names, Refusal> {
    let (mut found, everything) = (BTreeSet::new(), matchers.is_empty().then_some(""));
    for text in few(matchers)?.iter().map(String::as_str).chain(everything) {
        let selector = selector(text)?;
        for kind in view.history.kinds() {
            let sets = view.label_sets(kind, range);
            let selected =
                sets.iter().filter(|labels| selector.matches(|name| view.label(kind, labels, name)));
            selected.for_each(|labels| pick(kind, labels, &mut found));
        }
    }
    Ok(wire::Names { names: found.into_iter().filter(|name| !name.is_empty()).collect() })
}

fn label_names(view: &View, request: wire::LabelNamesRequest) -> Result<wire::Names, Refusal> {
    gather(view, &request.matchers, range(request.start, request.end)?, |_, labels, found| {
        let names = labels.iter().chain(view.common.iter()).map(|(name, _)| name);
        found.extend(names.chain(["__name__", "__profile_type__"]).map(str::to_owned));
    })
}

fn label_values(view: &View, request: wire::LabelValuesRequest) -> Result<wire::Names, Refusal> {
    gather(view, &request.matchers, range(request.start, request.end)?, |kind, labels, found| {
        found.insert(view.label(kind, labels, &request.name).to_owned());
    })
}

fn select_series(
    view: &View,
    request: wire::SelectSeriesRequest,
) -> Result<wire::SelectSeriesResponse, Refusal> {
    if !(0.001..=1e9).contains(&request.step) {
        return Err(Refusal::bad_request("step must be a positive number of seconds"));
    }
    let query = SeriesQuery {
        kind: kind(view, &request.type_id)?,
        range: range(request.start, request.end)?,
        selector: &selector(&request.selector)?,
        group_by: few(&request.group_by)?,
        step: (request.step * 1000.0).round() as i64,
        most: if request.limit > 0 { MAX_SERIES.min(request.limit as usize) } else { MAX_SERIES },
    };
    let series = series::select(view, &query)?.into_iter().map(|(values, points)| {
        let labels: Labels = request.group_by.iter().zip(values).collect();
        wire::Series {
            labels: labels.iter().map(Into::into).collect(),
            points: points.into_iter().map(|(timestamp, value)| wire::Point { value, timestamp }).collect(),
        }
    });
    Ok(wire::SelectSeriesResponse { series: series.collect() })
}

fn merge_stacks(
    view: &View,
    request: wire::MergeRequest,
    room: usize,
) -> Result<wire::MergeResponse, Refusal> {
    let range = range(request.start, request.end)?;
    let profile = view.profile(kind(view, &request.type_id)?, range, &selector(&request.selector)?);
    let most = match request.max_nodes {
        0 => DEFAULT_NODES,
        asked => usize::try_from(asked).map_or(MAX_NODES, |asked| asked.min(MAX_NODES)),
    };
    // Each name is in the message, and again in its encoding.
    let cost = |nodes: &[Node]| {
        let names: FxHashSet<_> = nodes.iter().map(|node| node.name).collect();
        64 * nodes.len() + names.iter().map(|name| 64 + 2 * name.len()).sum::<usize>()
    };
    Ok(wire::MergeResponse { flame_graph: flame_graph(&call_tree_within(&profile, most, false, room, cost)) })
}
