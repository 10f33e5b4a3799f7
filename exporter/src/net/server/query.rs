//! The query string of a request for stacks or windows.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use hyper::Uri;

use super::reply::Refusal;
use crate::{config::value::Span, export::selector::Selector, model::text::did_you_mean};

/// Those of every route.
const PARAMETERS: [&str; 4] = ["since", "from", "until", "selector"];
/// The labels that samples have without any config.
const LABELS: [&str; 25] = [
    "service_name",
    "node",
    "namespace",
    "pod",
    "container",
    "unit",
    "comm",
    "context",
    "probe",
    "duration_le",
    "reason",
    "event",
    "class",
    "direction",
    "stage",
    "interface",
    "netns",
    "function",
    "protocol",
    "port",
    "overflow",
    "state",
    "idle",
    "pid",
    "tid",
];
/// Far enough ahead to mean "no end", near enough to do sums with.
const LAST_UNIX_SECOND: f64 = 1e11;

/// Parameters by name. Each is removed when it is read, so that what is left over can be judged.
pub struct Query(BTreeMap<String, Vec<String>>);

impl Query {
    /// What parses a request's query. A request that waits holds only its text, which may be many times smaller.
    pub fn unread(uri: &Uri) -> impl Fn() -> Self + Send + Sync + use<> {
        let uri = uri.clone();
        move || Self::parse(uri.query())
    }

    pub fn parse(query: Option<&str>) -> Self {
        let mut parameters = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            parameters.entry(name.into_owned()).or_default().push(value.into_owned());
        }
        Self(parameters)
    }

    /// A parameter that may be given once.
    pub fn take(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        match self.0.remove(name) {
            Some(values) if values.len() > 1 => {
                Err(Refusal::bad_request(format!("{name} is given twice; keep one")))
            }
            values => Ok(values.and_then(|mut values| values.pop())),
        }
    }

    /// A parameter that may be repeated.
    pub fn take_all(&mut self, name: &str) -> Vec<String> {
        self.0.remove(name).unwrap_or_default()
    }

    /// The values of a parameter, which stays unread.
    pub fn peek(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn first_unread(&self) -> Option<&str> {
        self.0.keys().next().map(String::as_str)
    }

    /// A parameter that is a number of seconds, with or without a fraction.
    pub fn seconds(&mut self, name: &str) -> Result<Option<Duration>, Refusal> {
        let Some(text) = self.take(name)? else { return Ok(None) };
        match text.parse() {
            Ok(seconds @ 0.0..=LAST_UNIX_SECOND) => Ok(Some(Duration::from_secs_f64(seconds))),
            _ => Err(Refusal::bad_request(format!("{name}={text:?} is not a number of seconds"))),
        }
    }

    /// The time range that `since`, or `from` and `until`, ask for.
    pub fn range(&mut self, now: SystemTime) -> Result<Option<(SystemTime, SystemTime)>, Refusal> {
        let epoch = SystemTime::UNIX_EPOCH;
        let (from, until) = match (self.take("since")?, self.seconds("from")?, self.seconds("until")?) {
            (None, None, None) => return Ok(None),
            (Some(since), None, None) => {
                let since: Span =
                    since.parse().map_err(|error| Refusal::bad_request(format!("since: {error}")))?;
                (now.checked_sub(since.0).unwrap_or(epoch).max(epoch), now)
            }
            (None, from, until) => {
                (epoch + from.unwrap_or_default(), until.map_or(now, |until| epoch + until))
            }
            _ => return Err(Refusal::bad_request("give either since, or from and until")),
        };
        if from >= until {
            return Err(Refusal::bad_request(
                "the range is empty: from must come before until, in Unix seconds",
            ));
        }
        Ok(Some((from, until)))
    }

    /// `selector`, and every parameter still unread as a label filter. One that is no known label
    /// is refused, since a misspelt parameter would otherwise just match nothing. `parameters` are the
    /// route's own, and `is_label` knows the labels beyond the standard ones.
    pub fn into_selector(
        mut self,
        parameters: &[&str],
        is_label: impl Fn(&str) -> bool,
    ) -> Result<Selector, Refusal> {
        let text = self.take("selector")?.unwrap_or_default();
        let mut selector: Selector = text.parse().map_err(Refusal::bad_request)?;
        for (name, values) in self.0 {
            let is_split = ["arg_", "field_"].iter().any(|prefix| name.starts_with(prefix));
            if !(LABELS.contains(&name.as_str()) || is_split || is_label(&name)) {
                return Err(Refusal::bad_request(format!(
                    "{name:?} is neither a parameter nor a standard label (selector= takes any label){}",
                    did_you_mean(&name, parameters.iter().chain(&PARAMETERS).chain(&LABELS))
                )));
            }
            selector.require(&name, values);
        }
        Ok(selector)
    }
}
