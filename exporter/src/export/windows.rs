//! The increases of counters in each window, as JSON.

use std::{collections::BTreeMap, iter, sync::Arc, time::SystemTime};

use serde_json::json;

use super::time::unix_millis;
use crate::model::{Increase, Window};

/// The document in small pieces, since the whole may be many times as large as the history. A window
/// of which nothing is selected is listed too: it shows that the time was watched.
pub fn json<'a>(
    windows: &'a [Arc<Window>],
    is_selected: &'a dyn Fn(&Increase) -> bool,
) -> impl Iterator<Item = String> {
    let windows = windows.iter().enumerate().flat_map(move |(index, window)| {
        let (start, end) = (seconds(window.start), seconds(window.end));
        let head = format!(r#"{}{{"start":{start},"end":{end},"increases":["#, comma(index));
        let increases = window.increases.iter().filter(move |one| is_selected(one)).enumerate();
        enclosed(head, increases.map(|(index, one)| increase(index, one)), "]}")
    });
    enclosed(r#"{"windows":["#.into(), windows, "]}\n")
}

fn increase(index: usize, Increase { metric, labels, amount }: &Increase) -> String {
    let labels = json!(labels.iter().collect::<BTreeMap<_, _>>());
    format!(r#"{}{{"metric":{},"labels":{labels},"amount":{}}}"#, comma(index), json!(metric), json!(amount))
}

fn enclosed(head: String, items: impl Iterator<Item = String>, tail: &str) -> impl Iterator<Item = String> {
    iter::once(head).chain(items).chain([tail.to_owned()])
}

fn comma(index: usize) -> &'static str {
    if index == 0 { "" } else { "," }
}

fn seconds(time: SystemTime) -> f64 {
    unix_millis(time) as f64 / 1e3
}
