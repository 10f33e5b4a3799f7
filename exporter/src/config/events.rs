//! The `events` section.

pub mod filter;

use std::{borrow::Cow, fmt, str::FromStr};

use pilotlight_bpf::events::MAX_KEYS;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

use self::filter::Filter;
use super::{Config, Invalid, presets, value::Count};
use crate::model::glob::Glob;

/// Tracepoints that are counted together.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Event {
    /// The `name` label. By default, the patterns.
    #[serde(default)]
    pub name: Option<String>,
    /// One pattern or several: `sched:sched_wakeup`, `sched_wakeup`, `sched:*`, `!name`.
    #[serde(rename = "match")]
    pub patterns: Patterns,
    /// A filter in ftrace's syntax, such as `prev_comm ~ "nginx*" && prev_state & 2`.
    #[serde(default, rename = "where")]
    #[schemars(with = "Option<String>")]
    pub filter: Option<Filter>,
    /// Splits the count by fields, `comm`, `cpu` or `pod`.
    #[serde(default)]
    pub by: Vec<String>,
    /// The most series that `by` makes; further values fold into an overflow series.
    #[serde(default = "default_max_series")]
    #[schemars(with = "Option<Count<1, 100_000>>")]
    pub max_series: Count<1, 100_000>,
    /// Whether a rate-limited sample of the events' stacks is kept.
    #[serde(default)]
    pub stacks: bool,
    /// Whether the windows around a match are kept from eviction.
    #[serde(default)]
    pub snapshot: bool,
}

fn default_max_series() -> Count<1, 100_000> {
    Count(256)
}

impl Event {
    /// An entry with every default.
    pub fn of(patterns: Patterns) -> Self {
        Self {
            name: None,
            patterns,
            filter: None,
            by: Vec::new(),
            max_series: default_max_series(),
            stacks: false,
            snapshot: false,
        }
    }

    /// The value of the `name` label.
    pub fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.patterns.to_string())
    }

    /// What is wrong that needs no kernel to see, as the key at fault and the problem.
    pub fn problem(&self) -> Option<(&'static str, String)> {
        let repeated = self.by.iter().enumerate().find(|(index, key)| self.by[..*index].contains(key));
        let is_name = |key: &&String| !key.is_empty() && key.bytes().all(filter::is_name_byte);
        if self.name.as_ref().is_some_and(String::is_empty) {
            Some(("name", "the name is empty; write one, or leave the key out".into()))
        } else if self.patterns.0.iter().all(|pattern| pattern.excludes) {
            Some(("match", "no pattern selects an event; write one such as sched:sched_switch".into()))
        } else if self.by.len() > MAX_KEYS {
            Some(("by", format!("a count can be split by at most {MAX_KEYS} keys")))
        } else if let Some((_, key)) = repeated {
            Some(("by", format!("{key:?} is listed twice")))
        } else {
            let key = self.by.iter().find(|key| !is_name(key))?;
            Some(("by", format!("{key:?} is not a key; write a field's name, comm, cpu or pod")))
        }
    }
}

/// A pattern as ftrace's `set_event` takes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// As it was written.
    pub text: String,
    /// Whether it starts with `!`.
    pub excludes: bool,
    /// `None` for a bare name, which may be a category's or an event's.
    category: Option<Glob>,
    name: Glob,
}

impl Pattern {
    /// Whether it names this event, be it to select or to exclude it.
    pub fn names(&self, category: &str, name: &str) -> bool {
        match &self.category {
            Some(own) => own.matches(category) && self.name.matches(name),
            None => self.name.matches(name) || self.name.matches(category),
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let body = text.strip_prefix('!').unwrap_or(text);
        if body.is_empty()
            || body.matches(':').count() > 1
            || !body.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(format!("{text:?} is not a pattern; write category:event, event or category:*"));
        }
        let glob = |part: &str| Glob::parse(if part.is_empty() { "*" } else { part });
        let (category, name) = match body.split_once(':') {
            Some((category, name)) => (Some(glob(category)), glob(name)),
            None => (None, glob(body)),
        };
        Ok(Self { text: text.to_owned(), excludes: body != text, category, name })
    }
}

/// Patterns that apply in order: a later one overrides an earlier one.
#[derive(Clone, Debug, PartialEq)]
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    /// Whether this event is selected.
    pub fn select(&self, category: &str, name: &str) -> bool {
        self.0.iter().rfind(|pattern| pattern.names(category, name)).is_some_and(|last| !last.excludes)
    }
}

impl fmt::Display for Patterns {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.iter().map(|pattern| pattern.text.as_str()).collect::<Vec<_>>().join(","))
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> de::Visitor<'de> for OneOrMany {
            type Value = Patterns;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a pattern or a list of them, in quotes if it starts with ! or *")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Patterns, E> {
                Ok(Patterns(vec![text.parse().map_err(E::custom)?]))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Patterns, A::Error> {
                let mut patterns = Vec::new();
                while let Some(Patterns(more)) = items.next_element()? {
                    patterns.extend(more);
                }
                Ok(Patterns(patterns))
            }
        }

        from.deserialize_any(OneOrMany)
    }
}

impl JsonSchema for Patterns {
    fn schema_name() -> Cow<'static, str> {
        "Patterns".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "array"], "items": {"type": "string"}})
    }
}

impl<'de> Deserialize<'de> for Filter {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Text;

        impl de::Visitor<'_> for Text {
            type Value = Filter;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a filter such as `id == 2`, in quotes if it starts with !")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Filter, E> {
                text.parse().map_err(E::custom)
            }
        }

        from.deserialize_str(Text)
    }
}

/// The entries that run: those of the presets, then `events`. A later one replaces an earlier one of the same name.
pub fn effective(config: &Config) -> Vec<Event> {
    let of_presets = presets::chosen(config).flat_map(|preset| &preset.events);
    presets::merged(of_presets.chain(&config.events), Event::label)
}

pub(super) fn validate(entries: &[Event]) -> Result<(), Invalid> {
    for (index, entry) in entries.iter().enumerate() {
        if let Some((key, problem)) = entry.problem() {
            return Err(Invalid::at(format!("events[{index}].{key}"), problem));
        }
        let label = entry.label();
        if entries[..index].iter().any(|earlier| earlier.label() == label) {
            let problem = format!("two entries are called {label:?}; give this one a `name` of its own");
            return Err(Invalid::at(format!("events[{index}]"), problem));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selects(patterns: &[&str], category: &str, name: &str) -> bool {
        Patterns(patterns.iter().map(|text| text.parse().unwrap()).collect()).select(category, name)
    }

    #[test]
    fn patterns_are_read_as_ftrace_reads_them() {
        for pattern in
            ["sched:sched_wakeup", "sched_wakeup", "sched", "sched:*", "sched:", "*:*", ":sched_wakeup"]
        {
            assert!(selects(&[pattern], "sched", "sched_wakeup"), "{pattern}");
        }
        assert!(!selects(&["sched_wakeup"], "sched", "sched_wakeup_new"));
        assert!(!selects(&["irq:sched_wakeup"], "sched", "sched_wakeup"));
    }

    #[test]
    fn the_last_pattern_that_names_an_event_decides() {
        assert!(!selects(&["sched:*", "!sched_wakeup"], "sched", "sched_wakeup"));
        assert!(selects(&["sched:*", "!sched_wakeup"], "sched", "sched_switch"));
        assert!(selects(&["sched:*", "!sched_wak*", "sched_wakeup"], "sched", "sched_wakeup"));
    }
}
