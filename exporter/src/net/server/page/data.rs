//! The JSON that the page reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use hyper::StatusCode;
use serde_json::{Value, json};

use crate::{
    export::{
        selector::Selector,
        tree::{Node, call_tree_within},
    },
    model::{
        self, Labels, Metrics, ProfileKind, SeriesTable,
        time::{between, unix_millis, unix_seconds},
    },
    net::server::{
        Server,
        query::Query,
        reply::{JSON, Outcome, Refusal, Reply},
        series::{self, SeriesQuery},
        view::{Range, View},
    },
    record::Detail,
};

const MAX_NODES: usize = 16_384;
/// The most columns of a chart over time.
const COLUMNS: i64 = 120;
/// The most pods to choose from, and the most rows of losses and of other drops that are told apart.
const MAX_PODS: usize = 1024;
const MAX_ROWS: usize = 500;

/// The answer at `/page/api/NAME`.
pub fn data(server: &Server, view: &View, name: &str, mut query: Query) -> Outcome {
    let now = SystemTime::now();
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
        "dropped" => Reply::json(&dropped(view, range)),
        "drops" => Reply::json(&drop_counters(&server.node.metrics(), now)),
        _ => return Err(Refusal::new(StatusCode::NOT_FOUND, "no such route")),
    })
}

/// Written as text, since a tree of JSON values would take many times the memory.
fn flame(view: &View, kind: ProfileKind, (from, until): Range, selector: &Selector, room: usize) -> String {
    let spans = view.history.spans(from, until);
    let seconds: Duration = spans.iter().map(|&(start, end)| between(start, end)).sum();
    let kept: Duration = spans.iter().map(|&(start, end)| between(start.max(from), end.min(until))).sum();
    let profile = [view.profile(kind, (from, until), selector)];
    // The text is there twice, and quoting may double a name.
    let cost = |nodes: &[Node]| nodes.iter().map(|node| 256 + 4 * node.name.len()).sum();
    let nodes = call_tree_within(&profile, MAX_NODES, true, room, cost);
    let rows: Vec<_> = nodes
        .iter()
        .map(|node| (node.depth, node.name, node.is_kernel, node.total, node.own, node.is_runtime))
        .collect();
    let rows = serde_json::to_string(&rows).expect("tuples of numbers and text are JSON");
    let remarks = view.remarks.lock();
    let about = json!({
        "seconds": seconds.as_secs_f64(),
        "kept": kept.as_secs_f64(),
        "span": [unix_seconds(profile[0].start), unix_seconds(profile[0].end)],
        "empty": remarks.empty,
        "incomplete": remarks.incomplete,
    });
    format!(r#"{},"nodes":{rows}}}"#, about.to_string().strip_suffix('}').unwrap_or_default())
}

/// Milliseconds to a column: no finer than the windows, which would only repeat their values.
fn step(view: &View, (from, until): Range) -> i64 {
    let mut lengths: Vec<_> =
        view.history.spans(from, until).into_iter().map(|(start, end)| between(start, end)).collect();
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
    let mut pods = BTreeSet::new();
    view.visit_label_sets(&[kind], range, |_, labels| {
        if !labels.get("pod").is_empty() && pods.len() < MAX_PODS {
            pods.insert(["namespace", "pod"].map(|name| labels.get(name).to_owned()));
        }
    });
    Ok(json!({"step": step as f64 / 1e3, "points": points, "pods": pods}))
}

fn latencies(view: &View, range: Range) -> Value {
    let (origin, step) = (unix_millis(range.0), step(view, range));
    let (mut probes, mut with_stacks) =
        (BTreeMap::<Arc<str>, BTreeMap<(i64, i8), f64>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for window in view.windows(range, Detail::Totals) {
        let shares = series::shares(&window, origin, step);
        for (end, share) in shares.filter(|&(end, _)| end > origin && end - step < unix_millis(range.1)) {
            for latency in &window.latencies {
                let cells = probes.entry(latency.probe.clone()).or_default();
                for &(power, calls) in &latency.buckets {
                    *cells.entry((end, power)).or_default() += calls as f64 * share;
                }
            }
        }
        for sample in
            view.kind_at("slow").and_then(|kind| window.profile(kind)).iter().flat_map(|own| &own.samples)
        {
            let [probe, bound] = ["probe", "duration_le"].map(|name| sample.labels.get(name));
            with_stacks
                .entry(probe.to_owned())
                .or_default()
                .extend(bound.parse().map(|bound: f64| bound.log2() as i8));
        }
    }
    // Each probe's cells are text as soon as they are made, which keeps a hundred probes small.
    let probes = probes.into_iter().map(|(probe, cells)| {
        let numbers = cells.into_iter().map(|((end, power), calls)| format!("{} {power} {calls:.3}", (end - origin) / step - 1));
        json!({"cells": numbers.collect::<Vec<_>>().join(","), "slow": with_stacks.remove(&*probe).unwrap_or_default(), "probe": probe})
    });
    json!({"step": step as f64 / 1e3, "probes": probes.collect::<Vec<_>>()})
}

/// The drops of the windows that overlap a range, each row with its first and last moment. Those of a loss are to the second.
fn dropped(view: &View, range: Range) -> Value {
    let [mut losses, mut others] = [MAX_ROWS; 2].map(SeriesTable::<Arc<Labels>, (f64, Range)>::new);
    let add = |table: &mut SeriesTable<_, (f64, Range)>, labels: &Arc<Labels>, packets: f64, span: Range| {
        let fold = |labels: Arc<Labels>| {
            Arc::new(Labels::from([("class", labels.get("class")), ("overflow", "true")]))
        };
        let row = table.row(labels.clone(), fold, |_| (0.0, span));
        (row.0, row.1.1) = (row.0 + packets, span.1);
    };
    for window in view.windows(range, Detail::Totals) {
        for observation in &window.observations {
            for loss in &observation.losses {
                add(&mut losses, &loss.labels, loss.packets as f64, (observation.start, observation.end));
            }
        }
        for own in &window.increases {
            if own.metric == "pilotlight_packet_drops_total" && own.labels.get("class") != "loss" {
                add(&mut others, &own.labels, own.amount, (window.start, window.end));
            }
        }
    }
    let row = |(labels, &(packets, (from, until))): (&Arc<Labels>, &(f64, Range))| json!({"labels": labels, "packets": packets, "from": unix_seconds(from), "until": unix_seconds(until)});
    json!({"rows": losses.iter().chain(others.iter()).map(row).collect::<Vec<_>>()})
}

/// The drop counters that are not zero. The page has no use for them, but a release offered them.
fn drop_counters(metrics: &Metrics, now: SystemTime) -> Value {
    let series =
        metrics.family("pilotlight_packet_drops_total").into_iter().flat_map(|family| &family.series);
    let rows = series.filter_map(|(labels, value)| match *value {
        model::Value::Number(packets) if packets > 0.0 => Some(json!({"labels": labels, "packets": packets})),
        _ => None,
    });
    json!({"time": unix_seconds(now), "rows": rows.collect::<Vec<_>>()})
}
