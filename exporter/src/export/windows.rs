//! The increases of counters in each window, as JSON.

use std::{iter, sync::Arc};

use serde_json::{Value, json};

use crate::model::{Increase, Window, time::unix_seconds};

/// The document in small pieces, since the whole may be many times as large as the history. A window
/// of which nothing is selected is listed too: it shows that the time was watched. `why_empty` is asked at the end.
pub fn json<'a>(
    windows: impl Iterator<Item = Arc<Window>> + 'a,
    is_selected: &'a dyn Fn(&Increase) -> bool,
    why_empty: impl FnOnce() -> Option<Value> + 'a,
) -> impl Iterator<Item = String> {
    let windows = windows.enumerate().flat_map(move |(index, window)| {
        let (start, end) = (unix_seconds(window.start), unix_seconds(window.end));
        let head = format!(r#"{}{{"start":{start},"end":{end},"increases":["#, comma(index));
        let selected: Vec<_> = window.increases.iter().filter(|one| is_selected(one)).cloned().collect();
        let increases = selected.into_iter().enumerate().map(|(index, one)| increase(index, &one));
        iter::once(head).chain(increases).chain(["]}".to_owned()])
    });
    let tail =
        || format!("]{}}}\n", why_empty().map(|empty| format!(r#","empty":{empty}"#)).unwrap_or_default());
    iter::once(r#"{"windows":["#.to_owned()).chain(windows).chain(iter::once_with(tail))
}

fn increase(index: usize, Increase { metric, labels, amount }: &Increase) -> String {
    let labels = json!(labels);
    format!(r#"{}{{"metric":{},"labels":{labels},"amount":{}}}"#, comma(index), json!(metric), json!(amount))
}

fn comma(index: usize) -> &'static str {
    if index == 0 { "" } else { "," }
}
