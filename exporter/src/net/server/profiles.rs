//! `/debug/pprof/*`.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use hyper::StatusCode;
use tokio::task::spawn_blocking;

use super::{
    Server,
    query::Query,
    reply::{Outcome, Refusal, Reply, TEXT},
    view::{Range, View},
};
use crate::{
    export::{flamegraph, folded, pprof, selector::Selector},
    model::{Profile, ProfileKind},
};

/// What Go's handler takes when it is told nothing.
const DEFAULT_DURATION: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Format {
    Pprof,
    Folded,
    Svg,
}

/// What a request asks for.
struct Wish {
    format: Format,
    seconds: Option<Duration>,
    range: Option<Range>,
    /// The processes that it names.
    pids: Vec<u32>,
    selector: Selector,
}

impl Wish {
    fn of(mut query: Query, view: &View, now: SystemTime) -> Result<Self, Refusal> {
        let format = match query.take("format")?.as_deref() {
            None | Some("pprof") => Format::Pprof,
            Some("folded") => Format::Folded,
            Some("svg") => Format::Svg,
            Some(other) => {
                return Err(Refusal::bad_request(format!("no format {other:?}; use pprof, folded or svg")));
            }
        };
        let (seconds, range) = (query.seconds("seconds")?, query.range(now)?);
        let pid =
            |text: &String| text.parse().map_err(|_| Refusal::bad_request(format!("pid={text:?} is no PID")));
        let pids = query.peek("pid").iter().map(pid).collect::<Result<_, _>>()?;
        let selector = query.into_selector(&["seconds", "format"], |name| view.is_common_label(name))?;
        Ok(Self { format, seconds, range, pids, selector })
    }
}

/// Answers from the history, or waits for the next seconds' stacks.
pub async fn answer(
    server: &Arc<Server>,
    kind: ProfileKind,
    query: impl Fn() -> Query + Send + Sync + 'static,
    gzip: bool,
) -> Outcome {
    let now = SystemTime::now();
    // The selector is compiled again when its turn has come, so that no waiting request holds one.
    let wish = move |view: &View| Wish::of(query(), view, now);
    let (seconds, range, pids) = wish(&server.view).map(|wish| (wish.seconds, wish.range, wish.pids))?;
    // A recording has no next seconds, and gives all that it has.
    let is_recording = seconds.is_none() && !server.node.is_live_since(now);
    match (seconds, range.or(server.view.history.reach().filter(|_| is_recording))) {
        (Some(_), Some(_)) => Err(Refusal::bad_request("give either seconds, or a range of the past")),
        (None, Some(range)) => {
            let work = move |own: &Server, view: &View| {
                let Wish { format, selector, .. } = wish(view)?;
                own.encode(view, &view.profile(kind, range, &selector), format, gzip)
            };
            server.query(work).await
        }
        (seconds, None) => {
            let longest = server.settings.max_profile_duration.0;
            let duration = seconds.unwrap_or(DEFAULT_DURATION.min(longest));
            if duration.is_zero() || duration > longest {
                return Err(Refusal::bad_request(format!(
                    "seconds must be above 0 and at most {} (server.max_profile_duration); since= reads the past",
                    longest.as_secs_f64()
                )));
            }
            let _slot = server.captures.try_acquire().map_err(|_| {
                Refusal::busy(
                    "too many profiles are being taken at once; try again, or read the past with since=",
                )
            })?;
            let _watched = watch(server, kind, pids).await?;
            let captured = server.node.capture(kind, duration).await;
            let stopping = |_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "pilotlight is stopping");
            let profile = captured.map_err(stopping)?;
            let work = move |own: &Server, view: &View| {
                let Wish { format, selector, .. } = wish(view)?;
                let is_selected = view.filter(kind, &selector);
                let samples: Vec<_> =
                    profile.samples.iter().filter(|own| is_selected(&own.labels)).cloned().collect();
                if samples.is_empty() {
                    let sets = profile.samples.iter().map(|own| own.labels.clone()).collect();
                    view.remarks.lock().empty = Some(view.why_none_of(kind, &sets, &selector, true));
                }
                own.encode(view, &Profile { samples, ..profile }, format, gzip)
            };
            server.query(work).await
        }
    }
}

/// Processes that are profiled for one request. Letting go of them blocks.
struct Watched(Vec<Box<dyn Send>>);

impl Drop for Watched {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let processes = std::mem::take(&mut self.0);
            spawn_blocking(move || drop(processes));
        }
    }
}

async fn watch(server: &Arc<Server>, kind: ProfileKind, pids: Vec<u32>) -> Result<Watched, Refusal> {
    let node = server.node.clone();
    let watch = move || {
        let watched = pids.into_iter().map(|pid| node.watch_process(kind, pid)).collect::<Result<_, _>>()?;
        node.why_no_stacks(kind).map_or(Ok(Watched(watched)), Err)
    };
    let watched = spawn_blocking(watch).await.map_err(|error| Refusal::internal(error.to_string()))?;
    watched.map_err(Refusal::bad_request)
}

impl Server {
    fn encode(&self, view: &View, profile: &Profile, format: Format, gzip: bool) -> Outcome {
        let why_empty = view.remarks.lock().empty.as_ref().map(|empty| empty.message.clone());
        Ok(match format {
            Format::Pprof => Reply::new(
                "application/octet-stream",
                pprof::encode_with_comment(profile, why_empty.as_deref()),
            ),
            Format::Folded => Reply::text(TEXT, folded::lines(profile), gzip, self.answer_room())?,
            Format::Svg => {
                let name = pprof::ProfileType::from(profile.kind).name;
                let node = self.report.node_name();
                let title = format!("{name} on {node}, {:.0} s", profile.duration().as_secs_f64());
                let svg = flamegraph::svg(
                    profile,
                    &title,
                    &node,
                    &why_empty.unwrap_or_default(),
                    self.answer_room(),
                )
                .map_err(|error| Refusal::internal(format!("{error:#}")))?;
                Reply::new("image/svg+xml", svg).compressed(gzip)
            }
        })
    }
}
