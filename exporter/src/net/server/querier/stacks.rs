//! The calls that sum stacks.

use std::{cmp::Reverse, sync::Arc};

use prost::encoding::{WireType, encode_key, encode_varint};
use rustc_hash::FxHashSet;

use super::{Codec, few, kind, range, selector, unserved};
use crate::{
    export::{
        querier::{self as wire, FlameGraph},
        tree::{Node, OTHER, call_tree_within},
    },
    model::{Frame, Labels, Line, Module, ModuleKind, Profile, ProfileBuilder, ProfileKind, Sample},
    net::server::{
        reply::Refusal,
        series::{self, SeriesQuery},
        view::View,
    },
};

/// As in Pyroscope.
const DEFAULT_NODES: usize = 8192;
const MAX_NODES: usize = 32_768;
const MAX_SERIES: usize = 256;
const JSON_POINT_BYTES: usize = 64;

fn call_site(selector: Option<wire::StackSelector>) -> Result<Vec<String>, Refusal> {
    let selector = selector.unwrap_or_default();
    if selector.go_pgo.is_some() {
        return Err(unserved("profiles for Go's PGO"));
    }
    Ok(selector.call_site.into_iter().map(|call| call.name).collect())
}

/// The stacks that a request selects. A filter that cannot be applied is refused, or it would select them all.
fn select(view: &View, request: wire::MergeRequest) -> Result<Profile, Refusal> {
    for (filter, ids) in [
        ("filters by profile ID", &request.profile_id_selector),
        ("filters by trace ID", &request.trace_id_selector),
        ("filters by span ID", &request.span_selector),
    ] {
        if !ids.is_empty() {
            return Err(unserved(filter));
        }
    }
    let (range, call_site) = (range(request.start, request.end)?, call_site(request.stack_trace_selector)?);
    let mut profile = view.profile(kind(view, &request.type_id)?, range, &selector(&request.selector)?);
    profile.samples.retain(|sample| sample.stack.begins_with(&call_site));
    Ok(profile)
}

pub fn over_time(
    view: &View,
    request: wire::SelectSeriesRequest,
    codec: Codec,
    room: usize,
) -> Result<wire::SelectSeriesResponse, Refusal> {
    if !(0.001..=1e9).contains(&request.step) {
        return Err(Refusal::bad_request("step must be a positive number of seconds"));
    }
    if request.aggregation != 0 {
        return Err(unserved("averages, only sums"));
    }
    let query = SeriesQuery {
        kind: kind(view, &request.type_id)?,
        range: range(request.start, request.end)?,
        selector: &selector(&request.selector)?,
        call_site: &call_site(request.stack_trace_selector)?,
        group_by: few(&request.group_by)?,
        step: (request.step * 1000.0).round() as i64,
        most: if request.limit > 0 { MAX_SERIES.min(request.limit as usize) } else { MAX_SERIES },
    };
    let series = series::select(view, &query)?;
    let points: usize = series.iter().map(|(_, points)| points.len()).sum();
    if matches!(codec, Codec::Json) && points * JSON_POINT_BYTES > room {
        return Err(Refusal::too_large());
    }
    let series = series.into_iter().map(|(values, points)| {
        let labels: Labels = request.group_by.iter().zip(values).collect();
        wire::Series {
            labels: labels.iter().map(Into::into).collect(),
            points: points.into_iter().map(|(timestamp, value)| wire::Point { value, timestamp }).collect(),
        }
    });
    Ok(wire::SelectSeriesResponse { series: series.collect() })
}

/// The flame graph of one request, or the comparison of two, pruned to fit in `room`.
pub fn flame_graph(
    view: &View,
    sides: Vec<wire::MergeRequest>,
    room: usize,
) -> Result<(FlameGraph, ProfileKind), Refusal> {
    let most = sides.iter().map(|side| match side.max_nodes {
        0 => DEFAULT_NODES,
        asked => usize::try_from(asked).map_or(MAX_NODES, |asked| asked.min(MAX_NODES)),
    });
    let most = most.min().unwrap_or(DEFAULT_NODES);
    if sides.iter().any(|side| ![0, wire::FLAME_GRAPH].contains(&side.format)) {
        return Err(unserved("this format"));
    }
    let profiles: Vec<_> = sides.into_iter().map(|side| select(view, side)).collect::<Result<_, _>>()?;
    if profiles.iter().any(|profile| profile.kind != profiles[0].kind) {
        return Err(Refusal::bad_request("both sides must have the same profile type"));
    }
    // Each number and name is in the message, and again in its encoding.
    let cost = |nodes: &[Node]| {
        let names: FxHashSet<_> = nodes.iter().map(|node| node.name).collect();
        96 * profiles.len() * nodes.len() + names.iter().map(|name| 64 + 2 * name.len()).sum::<usize>()
    };
    let nodes = call_tree_within(&profiles, most, false, room, cost);
    Ok((FlameGraph::new(&nodes, profiles.len()), profiles[0].kind))
}

pub fn merged(
    view: &View,
    request: wire::MergeRequest,
    codec: Codec,
    room: usize,
) -> Result<Vec<u8>, Refusal> {
    if request.format == wire::PPROF {
        return Ok(in_response(pprof(view, request, codec, room)?, codec));
    }
    // Grafana wants an empty one left out.
    let flamegraph = Some(flame_graph(view, vec![request], room)?.0).filter(|graph| !graph.is_empty());
    Ok(codec.encode(&wire::FlameGraphResponse { flamegraph }))
}

pub fn compared(
    view: &View,
    request: wire::DiffRequest,
    room: usize,
) -> Result<wire::FlameGraphResponse, Refusal> {
    let sides =
        request.left.zip(request.right).ok_or_else(|| Refusal::bad_request("give both left and right"))?;
    Ok(wire::FlameGraphResponse { flamegraph: Some(flame_graph(view, vec![sides.0, sides.1], room)?.0) })
}

pub fn merged_profile(
    view: &View,
    request: wire::MergeProfileRequest,
    codec: Codec,
    room: usize,
) -> Result<Vec<u8>, Refusal> {
    let request = wire::MergeRequest {
        type_id: request.type_id,
        selector: request.selector,
        start: request.start,
        end: request.end,
        stack_trace_selector: request.stack_trace_selector,
        profile_id_selector: request.profile_id_selector,
        trace_id_selector: request.trace_id_selector,
        ..Default::default()
    };
    pprof(view, request, codec, room)
}

/// Without labels, as Pyroscope's. Until it fits, ever more of the light stacks are cut short at the call site.
fn pprof(view: &View, request: wire::MergeRequest, codec: Codec, room: usize) -> Result<Vec<u8>, Refusal> {
    let depth = request.stack_trace_selector.as_ref().map_or(0, |selector| selector.call_site.len());
    let (mut profile, none) = (select(view, request)?, Arc::new(Labels::new()));
    let module = Module::without_file(OTHER, ModuleKind::Marker);
    let other = Arc::new(Frame { module, address: 0, named: true, lines: [Line::of(OTHER)].into() });
    let mut whole = profile.samples.len();
    loop {
        profile.samples.sort_unstable_by_key(|sample| Reverse(sample.value));
        let samples = profile.samples.into_iter().enumerate().map(|(rank, sample)| {
            let stack = if rank < whole { sample.stack } else { sample.stack.cut(depth, &other) };
            Sample { stack, labels: none.clone(), ..sample }
        });
        profile.samples = samples.collect::<ProfileBuilder>().into_samples();
        // It is copied twice on its way into the answer.
        let encoded = match codec {
            Codec::Protobuf => wire::profile::protobuf(&profile, room / 3),
            Codec::Json => wire::profile::json(&profile, room / 3),
        };
        if encoded.is_some() || whole == 0 {
            return encoded.ok_or_else(Refusal::too_large);
        }
        whole /= 2;
    }
}

/// An encoded profile as the field `pprof.profile` of the answer to `SelectMergeStacktraces`.
fn in_response(profile: Vec<u8>, codec: Codec) -> Vec<u8> {
    let field = |tag, message: Vec<u8>| {
        let mut head = Vec::new();
        encode_key(tag, WireType::LengthDelimited, &mut head);
        encode_varint(message.len() as u64, &mut head);
        [head, message].concat()
    };
    match codec {
        Codec::Protobuf => field(5, field(1, profile)),
        Codec::Json => [&br#"{"pprof":{"profile":"#[..], &profile, b"}}"].concat(),
    }
}
