//! `/debug/pprof/*`.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use hyper::StatusCode;

use super::{
    Server,
    query::Query,
    reply::{Outcome, Refusal, Reply, TEXT},
};
use crate::{
    export::{flamegraph, folded, pprof},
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

/// Answers from the history, or waits for the next seconds' stacks.
pub async fn answer(server: &Arc<Server>, kind: ProfileKind, mut query: Query, gzip: bool) -> Outcome {
    let format = match query.take("format")?.as_deref() {
        None | Some("pprof") => Format::Pprof,
        Some("folded") => Format::Folded,
        Some("svg") => Format::Svg,
        Some(other) => {
            return Err(Refusal::bad_request(format!("no format {other:?}; use pprof, folded or svg")));
        }
    };
    let (seconds, range) = (query.seconds("seconds")?, query.range(SystemTime::now())?);
    let selector = query.into_selector(&["seconds", "format"], |name| server.view.is_common_label(name))?;
    let own = server.clone();
    match (seconds, range) {
        (Some(_), Some(_)) => Err(Refusal::bad_request("give either seconds, or a range of the past")),
        (None, Some(range)) => {
            server
                .queries
                .run(move || own.encode(&own.view.profile(kind, range, &selector), format, gzip))
                .await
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
            let captured = server.node.capture(kind, duration).await;
            let mut profile = captured
                .map_err(|_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "pilotlight is stopping"))?;
            let work = move || {
                profile.samples.retain(own.view.filter(kind, &selector));
                own.encode(&profile, format, gzip)
            };
            server.queries.run(work).await
        }
    }
}

impl Server {
    fn encode(&self, profile: &Profile, format: Format, gzip: bool) -> Outcome {
        Ok(match format {
            Format::Pprof => Reply::new("application/octet-stream", pprof::encode(profile)),
            Format::Folded => Reply::text(TEXT, folded::lines(profile), gzip, self.largest_answer)?,
            Format::Svg => {
                let name = pprof::ProfileType::from(profile.kind).name;
                let title = format!(
                    "{name} on {}, {:.0} s",
                    self.report.node_name(),
                    profile.duration().as_secs_f64()
                );
                let svg = flamegraph::svg(profile, &title)
                    .map_err(|error| Refusal::internal(format!("{error:#}")))?;
                Reply::new("image/svg+xml", svg).compressed(gzip)
            }
        })
    }
}
