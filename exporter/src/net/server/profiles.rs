//! `/debug/pprof/*`.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use hyper::{StatusCode, header};

use super::{
    Server,
    query::Query,
    reply::{Outcome, Refusal, Reply, TEXT},
};
use crate::{
    export::{flamegraph, folded, gzip::Gzip, pprof},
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

/// The kind of stacks at `/debug/pprof/NAME`.
pub fn kind_named(view: &super::View, name: &str) -> Option<ProfileKind> {
    view.history.kinds().into_iter().find(|kind| kind.route == name)
}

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
    let selector = query.into_selector(|name| server.view.is_common_label(name))?;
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
    /// Folded text repeats every name, so that of a long range may be larger than the whole history.
    fn folded(&self, profile: &Profile, gzip: bool) -> Outcome {
        if gzip {
            let mut stream = Gzip::default();
            folded::lines(profile).for_each(|line| stream.write(line.as_bytes()));
            return Ok(Reply::new(TEXT, stream.finish()).with_header(header::CONTENT_ENCODING, "gzip"));
        }
        let mut text = String::new();
        for line in folded::lines(profile) {
            text.push_str(&line);
            if text.len() as u64 > self.most_text {
                return Err(Refusal::bad_request(
                    "the answer would not fit in limits.memory; accept gzip (curl --compressed), or ask for less",
                ));
            }
        }
        Ok(Reply::new(TEXT, text))
    }

    fn encode(&self, profile: &Profile, format: Format, gzip: bool) -> Outcome {
        Ok(match format {
            Format::Pprof => Reply::new("application/octet-stream", pprof::encode(profile)),
            Format::Folded => self.folded(profile, gzip)?,
            Format::Svg => {
                let name = pprof::ProfileType::from(profile.kind).name;
                let title =
                    format!("{name} on {}, {:.0} s", self.report.name, profile.duration().as_secs_f64());
                let svg = flamegraph::svg(profile, &title)
                    .map_err(|error| Refusal::internal(format!("{error:#}")))?;
                Reply::new("image/svg+xml", svg).compressed(gzip)
            }
        })
    }
}
