//! Reads YAML as people save it, for every section alike.
//!
//! `serde_yaml` parses the file into a bounded [`document`], [`conform`] turns that into the value
//! that the schema describes, and `serde_yaml` deserialises the value into the config's types.

mod conform;
mod dialect;
mod document;
mod limits;
mod secrets;

use self::document::Document;
pub use self::limits::MAX_BYTES;
use super::{Config, ConfigError, Invalid, schema};

/// A problem and its line, which is 0 if none applies.
#[derive(PartialEq)]
struct Mistake {
    line: usize,
    invalid: Invalid,
}

impl Mistake {
    fn new(line: usize, key: &str, problem: impl Into<String>) -> Self {
        Self { line, invalid: Invalid::at(key, problem) }
    }

    /// `file:line: key: problem`, safe for a terminal.
    fn in_file(self, file: &str) -> ConfigError {
        let Invalid { key, problem } = self.invalid;
        let line = if self.line == 0 { String::new() } else { format!(":{}", self.line) };
        let key = if key.is_empty() { key } else { format!(" {}:", secrets::shown_key(&key)) };
        ConfigError(format!("{file}{line}:{key} {problem}").replace(char::is_control, "\u{fffd}"))
    }
}

/// Turns the bytes of the file `name` into a config that passes `validate`.
pub fn read(
    name: &str,
    bytes: &[u8],
    validate: impl FnOnce(&Config) -> Result<(), Invalid>,
) -> Result<Config, ConfigError> {
    let document = decode(bytes).and_then(Document::parse).map_err(|mistake| mistake.in_file(name))?;
    let config = conform::to_schema(&document, &schema::tree()).and_then(|value| {
        serde_path_to_error::deserialize(value)
            .map_err(|error| Invalid::at(error.path().to_string(), error.inner().to_string()))
    });
    config.and_then(|config| validate(&config).map(|()| config)).map_err(|Invalid { key, problem }| {
        Mistake::new(document.line_of(&key), &key, secrets::hide(problem, &document.root)).in_file(name)
    })
}

fn decode(bytes: &[u8]) -> Result<String, Mistake> {
    if bytes.len() > MAX_BYTES {
        return Err(Mistake::new(0, "", "the file is larger than 1 MiB; check that it is the config file"));
    }
    // A byte order mark overrides the encoding that is named here.
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    let unreadable = |c: char| c == char::REPLACEMENT_CHARACTER || c == '\0';
    // Another encoding does no harm in a comment.
    match text.lines().position(|line| !line.trim_start().starts_with('#') && line.contains(unreadable)) {
        Some(index) => Err(Mistake::new(index + 1, "", "this is not UTF-8 text; save the file as UTF-8")),
        // A block scalar on the last line ends with a line break, whether or not the editor saved one.
        None => {
            Ok(text.chars().map(dialect::escape).chain((!text.ends_with('\n')).then_some('\n')).collect())
        }
    }
}
