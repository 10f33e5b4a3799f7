//! The page for people, and its files.

mod data;

use hyper::header;
use serde_json::{Value, json};

pub use self::data::data;
use super::{
    reply::{HTML, Reply},
    view::View,
};
use crate::model::Measure;

const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The file at a path.
pub fn file(view: &View, path: &str) -> Option<Reply> {
    let reply = if path == "/" { Reply::new(HTML, index(view)) } else { asset(path)? };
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
        "/page/filters.js" => (SCRIPT, include_str!("filters.js")),
        "/page/flame.js" => (SCRIPT, include_str!("flame.js")),
        "/page/format.js" => (SCRIPT, include_str!("format.js")),
        "/page/kinds.js" => (SCRIPT, include_str!("kinds.js")),
        "/page/load.js" => (SCRIPT, include_str!("load.js")),
        "/page/main.js" => (SCRIPT, include_str!("main.js")),
        "/page/state.js" => (SCRIPT, include_str!("state.js")),
        "/page/tables.js" => (SCRIPT, include_str!("tables.js")),
        "/page/top.js" => (SCRIPT, include_str!("top.js")),
        "/page/view.js" => (SCRIPT, include_str!("view.js")),
        _ => return None,
    };
    Some(Reply::new(content_type, content))
}
