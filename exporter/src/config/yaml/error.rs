//! serde's complaints, reworded to name the fix and never to repeat a value, which may be a secret.

use std::fmt;

use serde::de::{self, Expected, Unexpected};

use crate::{config::schema, model::text::did_you_mean};

/// A problem, and where it is once that is known.
#[derive(Debug)]
pub struct Error {
    pub problem: String,
    place: Option<(usize, String)>,
}

impl Error {
    pub fn new(problem: impl Into<String>) -> Self {
        Self { problem: problem.into(), place: None }
    }

    /// Sets the line (0 if unknown) and key, unless a deeper place is set already.
    pub fn at(mut self, line: usize, key: &str) -> Self {
        self.place.get_or_insert_with(|| (line, key.to_owned()));
        self
    }

    /// `file:line: key: problem`, safe for a terminal.
    pub fn in_file(&self, file: &str) -> String {
        let (line, key) = self.place.as_ref().map_or((0, ""), |(line, key)| (*line, key));
        let line = if line == 0 { String::new() } else { format!(":{line}") };
        let key = if key.is_empty() { String::new() } else { format!(" {key}:") };
        format!("{file}{line}:{key} {}", self.problem).replace(char::is_control, "\u{fffd}")
    }
}

/// The start of a key, up to where a value may have run into it, as in `token:abc`.
pub fn shown_key(key: &str) -> String {
    let word = key.split([':', '=', ' ']).next().unwrap_or_default();
    let shown: String = word.chars().take(64).collect();
    if shown.len() == key.len() { shown } else { shown + "…" }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.problem)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: fmt::Display>(problem: T) -> Self {
        Self::new(problem.to_string())
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Seq => "a list",
            Unexpected::Map => "keys and values",
            Unexpected::Unit => "nothing",
            Unexpected::Bool(_) => "true or false",
            Unexpected::Signed(_) | Unexpected::Unsigned(_) | Unexpected::Float(_) => "a number",
            _ => "text",
        };
        Self::new(format!("found {found}; write {expected}"))
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::new(format!("this value cannot be used; write {expected}"))
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        let near = did_you_mean(variant, expected);
        Self::new(format!("unknown value; write one of {}{near}", expected.join(", ")))
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        let near = did_you_mean(&field.to_lowercase(), expected);
        let homes = schema::sections_with(field);
        Self::new(if field.contains([':', '=']) {
            "unknown key; write `key: value`, with a space after the colon".to_owned()
        } else if homes.is_empty() && !near.is_empty() {
            format!("unknown key{near}")
        } else if homes.is_empty() {
            format!("unknown key; the keys here are {}", expected.join(", "))
        } else {
            format!("unknown key here; it belongs {}, so check its indentation{near}", homes.join(" or "))
        })
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("the key {field} is missing; add it"))
    }
}
