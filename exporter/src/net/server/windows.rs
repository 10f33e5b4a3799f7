//! `/windows`: what the counters gained in each window of the history.

use std::{cell::Cell, time::SystemTime};

use serde_json::json;

use super::{
    Server,
    query::Query,
    remarks::Empty,
    reply::{JSON, Outcome, Refusal, Reply},
    view::View,
};
use crate::{export::windows, model::Increase, record::Detail};

/// The labels that counters have, and stacks do not.
const COUNTER_LABELS: [&str; 3] = ["cpu", "name", "uplink"];

/// With no range, all that is kept.
pub fn answer(server: &Server, view: &View, mut query: Query, gzip: bool) -> Outcome {
    let (now, node) = (SystemTime::now(), server.report.node_name());
    let (from, until) = query.range(now)?.unwrap_or((SystemTime::UNIX_EPOCH, now));
    let (metrics, counters) = (query.take_all("metric"), view.history.counters());
    // An empty answer would read as "nothing happened".
    if let Some(name) = metrics.iter().find(|name| !counters.contains(&name.as_str())) {
        let counters = counters.join(", ");
        return Err(Refusal::bad_request(format!(
            "windows do not record {name:?}; ask for one of {counters}"
        )));
    }
    let is_known = |name: &str| COUNTER_LABELS.contains(&name) || view.is_common_label(name);
    let selector = query.into_selector(&["metric"], is_known)?;
    let (has_any, has_selected) = (Cell::new(false), Cell::new(false));
    let is_selected = |increase: &Increase| {
        let label = |name: &str| match name {
            "__name__" => increase.metric,
            "node" if !view.is_common_label(name) => &node,
            _ => view.value(&increase.labels, name),
        };
        let is_wanted = metrics.is_empty() || metrics.iter().any(|wanted| wanted == increase.metric);
        let is_selected = is_wanted && selector.matches(label);
        has_any.set(has_any.get() || is_wanted);
        has_selected.set(has_selected.get() || is_selected);
        is_selected
    };
    let why_empty = || {
        let otherwise = || {
            if has_any.get() {
                Empty::no_match("increases", None)
            } else {
                Empty::nothing_happened("increases")
            }
        };
        let empty = (!has_selected.get())
            .then(|| Empty::unless_kept(&view.history, (from, until)).unwrap_or_else(otherwise))?;
        Some(json!(view.remarks.lock().empty.insert(empty)))
    };
    let pieces = windows::json(view.windows((from, until), Detail::Totals), &is_selected, why_empty);
    Reply::text(JSON, pieces, gzip, server.answer_room())
}
