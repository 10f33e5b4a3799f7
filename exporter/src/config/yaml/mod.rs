//! Reads YAML as people save it, for every section alike.
//!
//! [`tree`] builds a bounded tree that remembers lines and spellings, which `serde_yaml::Value`
//! forgets. [`typed`] hands it to serde, and has `serde_yaml` say what a plain scalar means.

mod error;
mod secrets;
mod tree;
mod typed;

use std::borrow::Cow;

use serde::de::DeserializeOwned;

use self::error::Error;
use super::{ConfigError, Invalid};

/// The largest file that is read.
pub const MAX_BYTES: usize = 1 << 20;

/// Turns the bytes of the file `name` into a `T` that passes `validate`.
pub fn read<T: DeserializeOwned>(
    name: &str,
    bytes: &[u8],
    validate: impl FnOnce(&T) -> Result<(), Invalid>,
) -> Result<T, ConfigError> {
    let fail = |error: Error| ConfigError(error.in_file(name));
    let root = decode(bytes).and_then(|text| tree::parse(&text)).map_err(fail)?;
    let checked = typed::from_tree(&root).and_then(|value| match validate(&value) {
        Ok(()) => Ok(value),
        Err(Invalid { key, problem }) => Err(Error::new(problem).at(root.line_of(&key), &key)),
    });
    checked.map_err(|error| fail(secrets::hide(error, &root)))
}

fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::new("the file is larger than 1 MiB; check that it is the config file"));
    }
    // A byte order mark overrides the encoding that is named here.
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    let unreadable = |c: char| c == char::REPLACEMENT_CHARACTER || c == '\0';
    // Another encoding does no harm in a comment.
    match text.lines().position(|line| !line.trim_start().starts_with('#') && line.contains(unreadable)) {
        Some(index) => Err(Error::new("this is not UTF-8 text; save the file as UTF-8").at(index + 1, "")),
        None => Ok(text),
    }
}
