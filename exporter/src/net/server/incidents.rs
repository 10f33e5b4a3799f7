//! `/explain` and `/incidents`.

use std::time::{Duration, SystemTime};

use hyper::{
    StatusCode,
    header::{self, HeaderValue},
};
use serde_json::{Value, json};

use super::{
    Server,
    query::Query,
    remarks::Empty,
    reply::{HTML, JSON, Outcome, Refusal, Reply, TEXT},
    view::{Range, View},
};
use crate::{
    explain::explain,
    export::{bundle::Bundle, findings, pprof},
    model::{
        Finding,
        text::did_you_mean,
        time::{between, unix_seconds},
    },
    record::store,
};

/// What `/explain` covers without a range, up to the newest window.
const RECENT: Duration = Duration::from_secs(3600);

fn range(query: &mut Query, parameters: &[&str]) -> Result<Option<Range>, Refusal> {
    let range = query.range(SystemTime::now())?;
    match query.first_unread() {
        Some(name) => Err(Refusal::bad_request(format!(
            "there is no parameter {name:?}; there are {}{}",
            parameters.join(", "),
            did_you_mean(name, parameters)
        ))),
        None => Ok(range),
    }
}

fn note_empty(view: &View, range: Range, things: &str) -> Empty {
    let empty = Empty::unless_kept(&view.history, range).unwrap_or_else(|| Empty::nothing_happened(things));
    view.remarks.lock().empty.insert(empty).clone()
}

/// `/explain`.
pub fn report(server: &Server, view: &View, mut query: Query) -> Outcome {
    let format = query.take("format")?;
    let newest = view.history.reach().map_or_else(SystemTime::now, |(_, newest)| newest);
    let range =
        range(&mut query, &["since", "from", "until", "format"])?.unwrap_or((newest - RECENT, newest));
    let (content_type, encode): (_, fn(&_) -> String) = match format.as_deref() {
        None | Some("json") => (JSON, findings::json),
        Some("text") => (TEXT, findings::text),
        Some("html") => (HTML, |report| findings::html(report, true)),
        Some(other) => {
            return Err(Refusal::bad_request(format!("no format {other:?}; use json, html or text")));
        }
    };
    let report = explain(&view.history, &server.report.node_name(), range, view.room);
    if report.findings.is_empty() {
        note_empty(view, range, "findings");
    }
    Ok(Reply::new(content_type, encode(&report)))
}

/// `/incidents`, the newest first.
pub fn list(server: &Server, view: &View, mut query: Query) -> Outcome {
    let range = range(&mut query, &["since", "from", "until"])?
        .unwrap_or((SystemTime::UNIX_EPOCH, SystemTime::now()));
    let live_until =
        view.history.reach().map(|(_, newest)| newest).filter(|&newest| server.node.is_live_since(newest));
    let entry = |own: &Finding| {
        json!({
            "id": own.id,
            "cause": own.cause,
            "summary": own.summary,
            "packets": own.packets,
            "from": unix_seconds(own.from),
            "until": unix_seconds(own.until),
            "ongoing": live_until.is_some_and(|newest| between(own.until, newest) < Finding::PAUSE && server.node.is_live_since(own.until)),
            "bundle": format!("/incidents/{}.tar.gz", own.id),
            "findings": [own],
        })
        .to_string()
    };
    let all = view.history.incidents(|list| list.all());
    let entries: Vec<_> = all
        .iter()
        .rev()
        .filter(|own| own.from < range.1 && own.until > range.0)
        .map(|own| entry(own))
        .collect();
    let empty =
        entries.is_empty().then(|| format!(r#","empty":{}"#, json!(note_empty(view, range, "incidents"))));
    Ok(Reply::new(JSON, format!("{{\"incidents\":[{}]{}}}\n", entries.join(","), empty.unwrap_or_default())))
}

/// `/incidents/NAME`: the report of the incident's time, its profiles, and a data folder with its windows.
pub fn bundle(server: &Server, view: &View, name: &str) -> Outcome {
    let incident = name.strip_suffix(".tar.gz").and_then(|id| view.history.incidents(|list| list.get(id)));
    let missing = || {
        Refusal::new(
            StatusCode::NOT_FOUND,
            "no such incident is kept; /incidents lists them, each with its bundle",
        )
    };
    let (incident, node) = (incident.ok_or_else(missing)?, server.report.node_name());
    let (range, folder) = ((incident.from, incident.until), format!("pilotlight-{}", incident.id));
    let mut bundle = Bundle::new(folder.clone(), incident.until);
    // The incident's times are rounded to the millisecond.
    let mut report = explain(&view.history, &node, (range.0, range.1 + Duration::from_millis(1)), view.room);
    bundle.add("report.json", findings::json(&report).as_bytes());
    report.findings.sort_by_key(|own| !own.is_of_same_loss(&incident));
    bundle.add("report.html", findings::html(&report, false).as_bytes());
    for kind in view.history.kinds() {
        let profile = view.history.profile(kind, range, view.room, |_| true);
        if !profile.samples.is_empty() {
            let name = if kind.route == "profile" { "cpu" } else { kind.route };
            bundle.add(&format!("profiles/{name}.pb.gz"), &pprof::encode(&profile));
        }
    }
    let kernel = server.node.status().get("kernel").and_then(Value::as_str).unwrap_or_default().to_owned();
    store::files_of(&view.history, &incident, [&node, &kernel], view.room, |path, bytes| {
        bundle.add(path, bytes)
    });
    view.remarks.lock().incomplete = view.history.trouble(range.0, range.1);
    let disposition =
        HeaderValue::try_from(format!("attachment; filename=\"{folder}.tar.gz\"")).map_err(|_| missing())?;
    Ok(Reply::new("application/gzip", bundle.finish())
        .with_header_value(header::CONTENT_DISPOSITION, disposition))
}
