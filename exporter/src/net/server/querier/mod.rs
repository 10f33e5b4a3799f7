//! Pyroscope's query API, as far as Grafana's data source and Profiles Drilldown use it.

mod labels;
mod render;
mod stacks;

use std::time::SystemTime;

use hyper::StatusCode;
use prost::Message;
use serde::{Serialize, de::DeserializeOwned};

pub use self::render::render;
use super::{
    reply::{JSON, Outcome, Refusal, Reply},
    view::{Range, View},
};
use crate::{
    export::{querier::Empty, selector::Selector},
    model::{ProfileKind, time::from_unix_millis},
};

/// Where the routes for GET lie.
pub const RENDER: &str = "/pyroscope/";
const QUERIER: &str = "/querier.v1.QuerierService/";
const SETTINGS: &str = "/settings.v1.";
const PROTOBUF: &str = "application/proto";
/// The most selectors, or labels to group by, in one request.
const MAX_TERMS: usize = 16;

/// Whether a path is that of a call in the Connect protocol.
pub fn is_call(path: &str) -> bool {
    path.starts_with(QUERIER) || path.starts_with(SETTINGS)
}

/// How a call's request and response are written.
#[derive(Clone, Copy)]
pub enum Codec {
    Protobuf,
    Json,
}

impl Codec {
    pub fn of(content_type: &str) -> Result<Self, Refusal> {
        match content_type.split(';').next().unwrap_or_default().trim() {
            PROTOBUF => Ok(Self::Protobuf),
            JSON => Ok(Self::Json),
            _ => Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, format!("send {PROTOBUF} or {JSON}"))),
        }
    }

    fn decode<M: Message + Default + DeserializeOwned>(self, request: &[u8]) -> Result<M, Refusal> {
        match self {
            Self::Protobuf => M::decode(request).map_err(|error| Refusal::bad_request(error.to_string())),
            Self::Json => {
                serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(request))
                    .map_err(|error| Refusal::bad_request(error.to_string()))
            }
        }
    }

    fn encode(self, response: &(impl Message + Serialize)) -> Vec<u8> {
        match self {
            Self::Protobuf => response.encode_to_vec(),
            Self::Json => serde_json::to_vec(response).expect("the messages are JSON"),
        }
    }
}

/// The response to one call, built in `room` bytes.
pub fn call(view: &View, path: &str, codec: Codec, request: &[u8], room: usize) -> Outcome {
    let response = match path.strip_prefix(QUERIER).unwrap_or(path) {
        "ProfileTypes" => codec.encode(&labels::profile_types(view)),
        "GetProfileStats" => codec.encode(&labels::profile_stats(view)),
        "LabelNames" => codec.encode(&labels::names(view, codec.decode(request)?)?),
        "LabelValues" => codec.encode(&labels::values(view, codec.decode(request)?)?),
        "Series" => codec.encode(&labels::series(view, codec.decode(request)?, room)?),
        "SelectSeries" => codec.encode(&stacks::over_time(view, codec.decode(request)?, codec, room)?),
        "SelectMergeStacktraces" => stacks::merged(view, codec.decode(request)?, codec, room)?,
        "SelectMergeProfile" => stacks::merged_profile(view, codec.decode(request)?, codec, room)?,
        "Diff" => codec.encode(&stacks::compared(view, codec.decode(request)?, room)?),
        // None can be stored. With this answer Drilldown takes its defaults; without, it hides features.
        "/settings.v1.SettingsService/Get" => codec.encode(&Empty {}),
        method => return Err(unserved(method)),
    };
    Ok(Reply::new(if matches!(codec, Codec::Json) { JSON } else { PROTOBUF }, response))
}

fn unserved(what: &str) -> Refusal {
    Refusal::new(
        StatusCode::NOT_IMPLEMENTED,
        format!("pilotlight does not serve {what}; a Pyroscope server does"),
    )
}

fn kind(view: &View, type_id: &str) -> Result<ProfileKind, Refusal> {
    let wanted = type_id.strip_suffix(":delta").unwrap_or(type_id);
    view.history.kinds().into_iter().find(|kind| kind.type_id == wanted).ok_or_else(|| {
        let known = view.history.kinds().iter().map(|kind| kind.type_id).collect::<Vec<_>>().join(", ");
        Refusal::bad_request(format!("no profile type {type_id:?}; there are {known}"))
    })
}

fn selector(text: &str) -> Result<Selector, Refusal> {
    text.parse().map_err(Refusal::bad_request)
}

fn few(terms: &[String]) -> Result<&[String], Refusal> {
    if terms.len() > MAX_TERMS {
        return Err(Refusal::bad_request(format!("more than {MAX_TERMS} selectors or labels")));
    }
    Ok(terms)
}

/// Label look-ups may leave the times out, to mean all that is kept.
fn range(start: i64, end: i64) -> Result<Range, Refusal> {
    match end {
        0 => Ok((from_unix_millis(start), SystemTime::now())),
        _ if start > end => Err(Refusal::bad_request("start is after end")),
        _ => Ok((from_unix_millis(start), from_unix_millis(end))),
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use super::*;
    use crate::{
        export::tests::{KIND, calls},
        model::{Labels, Profile, Sample, Window},
        record::History,
    };

    /// 2,000 pods, in each of which `main` calls a function of its own once.
    fn view() -> View {
        let history = History::new(Duration::from_secs(3600));
        history.register(KIND);
        let main = calls(&["main"], 1).stack;
        let sample = |index| {
            let name = format!("{index:0100}");
            let stack = calls(&[&name], 1).stack.frames().iter().chain(main.frames()).cloned().collect();
            Sample { stack, labels: Arc::new(Labels::from([("pod", &name)])), count: 1, value: 1 }
        };
        let (start, end) = (from_unix_millis(1000), from_unix_millis(11_000));
        let profile = Profile { kind: KIND, start, end, period: 1, samples: (0..2000).map(sample).collect() };
        history.push(Window { profiles: vec![profile], ..Window::empty(start, end) });
        View::new(history, Labels::new(), usize::MAX, Arc::new(|_| None))
    }

    #[test]
    fn a_pruned_pprof_keeps_its_total_and_its_call_site() {
        let request = format!(
            r#"{{"profileTypeID": "{}", "stackTraceSelector": {{"callSite": [{{"name": "main"}}]}}}}"#,
            KIND.type_id
        );
        let request = Codec::Json.decode(request.as_bytes()).unwrap();
        let answer = stacks::merged_profile(&view(), request, Codec::Protobuf, 100_000).unwrap();
        let profile: pprof::protos::Profile = pprof::protos::Message::decode(&*answer).unwrap();
        assert_eq!(profile.sample.iter().map(|sample| sample.value[0]).sum::<i64>(), 2000);
        assert!(
            (100..2000).contains(&profile.sample.len()) && profile.string_table.contains(&"other".into())
        );
        let main = profile.sample[0].location_id[1];
        assert!(profile.sample.iter().all(|sample| sample.location_id[1..] == [main]));
    }

    #[test]
    fn an_answer_fits_its_room_by_pruning_or_is_refused() {
        let view = view();
        let side = format!(r#""profileTypeID": "{}", "step": "1", "groupBy": ["pod"]"#, KIND.type_id);
        let request = format!(r#"{{{side}, "left": {{{side}}}, "right": {{{side}}}}}"#);
        for (method, is_pruned) in [
            ("SelectMergeStacktraces", true),
            ("Diff", true),
            ("Series", false),
            ("SelectSeries", false),
            ("SelectMergeProfile", true),
        ] {
            let size =
                |room| call(&view, method, Codec::Json, request.as_bytes(), room).map(|own| own.size());
            assert!(size(16 << 20).unwrap() > 100_000, "{method}");
            match size(100_000) {
                Ok(size) => assert!(is_pruned && size <= 100_000, "{method}: {size}"),
                Err(refusal) => assert!(!is_pruned && refusal.message.contains("limits.memory"), "{method}"),
            }
        }
    }
}
