//! `/pyroscope/render` and `/pyroscope/render-diff`.

use std::time::SystemTime;

use super::{stacks::flame_graph, unserved};
use crate::{
    config::value::Span,
    export::querier::MergeRequest,
    model::time::unix_millis,
    net::server::{
        query::Query,
        reply::{JSON, Outcome, Refusal, Reply},
        view::View,
    },
};

/// As seconds, this is thousands of years ahead.
const FIRST_MILLISECOND: i64 = 100_000_000_000;

pub fn render(view: &View, route: &str, mut query: Query, room: usize) -> Outcome {
    let parameters: &[_] = match route {
        "render" => &[["query", "from", "until"]],
        "render-diff" => &[["leftQuery", "leftFrom", "leftUntil"], ["rightQuery", "rightFrom", "rightUntil"]],
        _ => return Err(unserved(route)),
    };
    if query.take("format")?.is_some_and(|format| format != "json") {
        return Err(unserved("this format"));
    }
    let max_nodes = query.take("maxNodes")?.or(query.take("max-nodes")?).map_or(Ok(0), |text| text.parse());
    let max_nodes = max_nodes.map_err(|_| Refusal::bad_request("max-nodes is not a number"))?;
    let now = unix_millis(SystemTime::now());
    let side = |&[name, from, until]: &[&str; 3]| {
        let text = query.take(name)?.ok_or_else(|| Refusal::bad_request(format!("{name} is missing")))?;
        let (type_id, selector) = text.split_at(text.find('{').unwrap_or(text.len()));
        let (type_id, selector) = (type_id.trim().to_owned(), selector.to_owned());
        let (start, end) = (time(&mut query, from, now)?, time(&mut query, until, now)?);
        Ok(MergeRequest { type_id, selector, start, end, max_nodes, ..Default::default() })
    };
    let sides = parameters.iter().map(side).collect::<Result<_, _>>()?;
    if query.take("aggregation")?.is_some_and(|aggregation| aggregation != "sum") {
        return Err(unserved("averages, only sums"));
    }
    if let Some(name) = query.first_unread() {
        return Err(unserved(&format!("the parameter {name:?}")));
    }
    let (graph, kind) = flame_graph(view, sides, room)?;
    Ok(Reply::new(JSON, graph.flamebearer(kind)))
}

/// A parameter in Unix milliseconds; `now` if it is left out.
fn time(query: &mut Query, name: &str, now: i64) -> Result<i64, Refusal> {
    let Some(text) = query.take(name)?.filter(|text| text != "now") else { return Ok(now) };
    let ago =
        || Some(now.saturating_sub(text.strip_prefix("now-")?.parse::<Span>().ok()?.0.as_millis() as i64));
    match text.parse() {
        Ok(seconds @ 0..FIRST_MILLISECOND) => Ok(seconds * 1000),
        parsed => {
            parsed.ok().filter(|&millis| millis < FIRST_MILLISECOND * 1000).or_else(ago).ok_or_else(|| {
                Refusal::bad_request(format!(
                    "{name}={text:?}: write Unix seconds or milliseconds, or now-1h"
                ))
            })
        }
    }
}
