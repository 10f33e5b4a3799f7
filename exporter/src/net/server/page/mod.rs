//! The page for people: its files, and the JSON that it reads. That JSON is no stable interface.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use hyper::{StatusCode, header};
use serde_json::{Value, json};

use super::{
    Server,
    query::Query,
    reply::{JSON, Outcome, Refusal, Reply},
    series::{self, SeriesQuery},
    view::{Range, View},
};
use crate::{
    export::{
        selector::Selector,
        time::{unix, unix_millis},
        tree::{Node, call_tree_within},
    },
    model::{self, Measure, Metrics, ProfileKind},
};

const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const MAX_NODES: usize = 16_384;
/// The most columns of a chart over time.
const COLUMNS: i64 = 120;

/// The file at a path.
pub fn file(view: &View, path: &str) -> Option<Reply> {
    let reply = if path == "/" { Reply::new("text/html; charset=utf-8", index(view)) } else { asset(path)? };
    Some(reply.with_header(header::CONTENT_SECURITY_POLICY, POLICY))
}

/// The page, with the kinds of profile written into it.
fn index(view: &View) -> String {
    let kinds = view.history.kinds().into_iter().map(|kind| {
        let measure = match kind.measure {
            Measure::Count => "count",
            Measure::SampledTime => "sampled_time",
            Measure::ElapsedTime => "elapsed_time",
        };
        json!({"route": kind.route, "counted": kind.counted, "measure": measure})
    });
    include_str!("index.html")
        .replace("[/* kinds */]", &Value::from_iter(kinds).to_string().replace('<', "\\u003c"))
}

fn asset(path: &str) -> Option<Reply> {
    let (content_type, content) = match path {
        "/page/icon.svg" => ("image/svg+xml", include_str!("icon.svg")),
        "/page/style.css" => ("text/css; charset=utf-8", include_str!("style.css")),
        "/page/api.js" => (SCRIPT, include_str!("api.js")),
        "/page/charts.js" => (SCRIPT, include_str!("charts.js")),
        "/page/dom.js" => (SCRIPT, include_str!("dom.js")),
        "/page/flame.js" => (SCRIPT, include_str!("flame.js")),
        "/page/format.js" => (SCRIPT, include_str!("format.js")),
        "/page/kinds.js" => (SCRIPT, include_str!("kinds.js")),
        "/page/main.js" => (SCRIPT, include_str!("main.js")),
        "/page/tables.js" => (SCRIPT, include_str!("tables.js")),
        "/page/view.js" => (SCRIPT, include_str!("view.js")),
        _ => return None,
    };
    Some(Reply::new(content_type, content))
}

/// The answer at `/page/api/NAME`.
pub fn data(server: &Server, name: &str, mut query: Query) -> Outcome {
    let (view, now) = (&server.view, SystemTime::now());
    let range = query.range(now)?.unwrap_or((SystemTime::UNIX_EPOCH, now));
    let kind =
        query.take("type")?.map_or(view.history.kinds().first().copied(), |route| view.kind_at(&route));
    let kind =
        kind.ok_or_else(|| Refusal::bad_request(format!("type is one of {}", view.routes().join(", "))))?;
    let selector = query.into_selector(&["type"], |name| view.is_common_label(name))?;
    Ok(match name {
        "flame" => Reply::new(JSON, flame(view, kind, range, &selector, server.answer_room())),
        "timeline" => Reply::json(&timeline(view, kind, range, &selector)?),
        "latencies" => Reply::json(&latencies(view, range)),
        "drops" => Reply::json(&drops(&server.node.metrics())),
        _ => return Err(Refusal::new(StatusCode::NOT_FOUND, "no such route")),
    })
}

fn between(from: SystemTime, until: SystemTime) -> Duration {
    until.duration_since(from).unwrap_or_default()
}

/// Written as text, since a tree of JSON values would take many times the memory.
fn flame(view: &View, kind: ProfileKind, (from, until): Range, selector: &Selector, room: usize) -> String {
    let windows = view.history.windows(from, until);
    let seconds: Duration = windows.iter().map(|window| between(window.start, window.end)).sum();
    let kept: Duration =
        windows.iter().map(|window| between(window.start.max(from), window.end.min(until))).sum();
    let profile = [view.profile(kind, (from, until), selector)];
    // The text is there twice, and quoting may double a name.
    let cost = |nodes: &[Node]| nodes.iter().map(|node| 256 + 4 * node.name.len()).sum();
    let nodes = call_tree_within(&profile, MAX_NODES, true, room, cost);
    let rows: Vec<_> =
        nodes.iter().map(|node| (node.depth, node.name, node.is_kernel, node.total, node.own)).collect();
    let rows = serde_json::to_string(&rows).expect("tuples of numbers and text are JSON");
    format!(r#"{{"seconds":{},"kept":{},"nodes":{rows}}}"#, seconds.as_secs_f64(), kept.as_secs_f64())
}

/// Milliseconds to a column: no finer than the windows, which would only repeat their values.
fn step(view: &View, (from, until): Range) -> i64 {
    let windows = view.history.windows(from, until);
    let mut lengths: Vec<_> = windows.iter().map(|window| between(window.start, window.end)).collect();
    lengths.sort_unstable();
    let usual = lengths.get(lengths.len() / 2).map_or(0, |length| length.as_millis() as i64);
    let whole = between(from, until).as_millis() as i64;
    let columns = (whole as f64 / usual.max(1) as f64).round() as i64;
    whole / columns.clamp(1, COLUMNS) + 1
}

fn timeline(view: &View, kind: ProfileKind, range: Range, selector: &Selector) -> Result<Value, Refusal> {
    let step = step(view, range);
    let series = series::select(
        view,
        &SeriesQuery { kind, range, selector, call_site: &[], group_by: &[], step, most: 1 },
    )?;
    let points: Vec<_> =
        series.iter().flat_map(|(_, points)| points).map(|(end, sum)| (*end as f64 / 1e3, sum)).collect();
    let label_sets = view.label_sets(kind, range);
    let pods = label_sets.iter().map(|labels| (labels.get("namespace"), labels.get("pod")));
    let pods: BTreeSet<_> = pods.filter(|(_, pod)| !pod.is_empty()).collect();
    Ok(json!({"step": step as f64 / 1e3, "points": points, "pods": pods}))
}

fn latencies(view: &View, range: Range) -> Value {
    let (origin, step) = (unix_millis(range.0), step(view, range));
    let windows = view.history.windows(range.0, range.1);
    let mut probes = BTreeMap::<&str, BTreeMap<(i64, i8), f64>>::new();
    for window in &windows {
        let shares = series::shares(window, origin, step);
        for (end, share) in shares.filter(|&(end, _)| end > origin && end - step < unix_millis(range.1)) {
            for latency in &window.latencies {
                let cells = probes.entry(&latency.probe).or_default();
                for &(power, calls) in &latency.buckets {
                    *cells.entry((end, power)).or_default() += calls as f64 * share;
                }
            }
        }
    }
    // Each probe's cells are text as soon as they are made, which keeps a hundred probes small.
    let probes = probes.into_iter().map(|(probe, cells)| {
        let numbers = cells
            .into_iter()
            .map(|((end, power), calls)| format!("{} {power} {calls:.3}", (end - origin) / step - 1));
        json!({"probe": probe, "cells": numbers.collect::<Vec<_>>().join(",")})
    });
    json!({"step": step as f64 / 1e3, "probes": probes.collect::<Vec<_>>()})
}

/// The drop counters that are not zero.
fn drops(metrics: &Metrics) -> Value {
    let series =
        metrics.family("pilotlight_packet_drops_total").into_iter().flat_map(|family| &family.series);
    let rows = series.filter_map(|(labels, value)| match *value {
        model::Value::Number(packets) if packets > 0.0 => {
            Some(json!({"labels": labels.iter().collect::<BTreeMap<_, _>>(), "packets": packets}))
        }
        _ => None,
    });
    json!({"time": unix(SystemTime::now()).as_secs_f64(), "rows": rows.collect::<Vec<_>>()})
}
