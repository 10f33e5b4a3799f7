//! `/windows`: what the counters gained in each window of the history.

use std::time::SystemTime;

use super::{
    Server,
    query::Query,
    reply::{JSON, Outcome, Refusal, Reply},
};
use crate::{export::windows, model::Increase};

/// The labels that counters have, and stacks do not.
const COUNTER_LABELS: [&str; 3] = ["cpu", "name", "uplink"];

/// With no range, all that is kept.
pub fn answer(server: &Server, mut query: Query, gzip: bool) -> Outcome {
    let (view, now, node) = (&server.view, SystemTime::now(), server.report.node_name());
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
    let is_selected = |increase: &Increase| {
        let label = |name: &str| match name {
            "__name__" => increase.metric,
            "node" if !view.is_common_label(name) => &node,
            _ => view.value(&increase.labels, name),
        };
        (metrics.is_empty() || metrics.iter().any(|wanted| wanted == increase.metric))
            && selector.matches(label)
    };
    let kept = view.history.windows(from, until);
    Reply::text(JSON, windows::json(&kept, &is_selected), gzip, server.answer_room())
}
