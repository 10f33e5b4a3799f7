//! What an answer says about itself: why it is empty, and what is missing from it.

use hyper::header::{HeaderName, HeaderValue};
use serde::Serialize;

use super::{reply::Reply, view::Range};
use crate::{
    model::{text::printable, time::utc_span},
    record::History,
};

const MAX_HEADER_CHARS: usize = 400;

#[derive(Default)]
pub struct Remarks {
    pub empty: Option<Empty>,
    pub incomplete: Option<String>,
}

/// Why an answer is empty.
#[derive(Clone, Debug, Serialize)]
pub struct Empty {
    pub reason: &'static str,
    /// A sentence.
    pub message: String,
}

impl Empty {
    /// `None` if a window of the range is kept.
    pub fn unless_kept(history: &History, (from, until): Range) -> Option<Self> {
        let message = || match history.reach() {
            Some((oldest, newest)) => format!(
                "Nothing is kept of this range. What is kept reaches from {}.",
                utc_span(oldest, newest)
            ),
            None => "Nothing is kept yet, since the first window has not ended.".to_owned(),
        };
        history.spans(from, until).is_empty().then(|| Self { reason: "nothing_kept", message: message() })
    }

    /// `things` are in the plural.
    pub fn nothing_happened(things: &str) -> Self {
        Self { reason: "nothing_happened", message: format!("This time is kept, and has no {things}.") }
    }

    pub fn switched_off(why: String) -> Self {
        Self { reason: "switched_off", message: format!("Nothing of this kind is recorded: {why}.") }
    }

    /// `unmet` is the one condition that nothing meets, if there is such a one.
    pub fn no_match(things: &str, unmet: Option<String>) -> Self {
        let which = unmet.map(|unmet| format!(": {unmet}")).unwrap_or_default();
        let end = if which.ends_with('?') { "" } else { "." };
        Self {
            reason: "no_match",
            message: format!("There are {things} in this range, but the filters match nothing{which}{end}"),
        }
    }
}

impl Remarks {
    /// Puts them in the headers, which every format has.
    pub fn add_to(&self, reply: Reply) -> Reply {
        let empty = self
            .empty
            .as_ref()
            .map(|Empty { reason, message }| ("pilotlight-empty", format!("{reason}; {message}")));
        let headers =
            empty.into_iter().chain(self.incomplete.clone().map(|text| ("pilotlight-incomplete", text)));
        headers.fold(reply, |reply, (name, text)| {
            let text: String = printable(text.as_bytes()).chars().take(MAX_HEADER_CHARS).collect();
            let value = HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static(""));
            reply.with_header_value(HeaderName::from_static(name), value)
        })
    }
}
