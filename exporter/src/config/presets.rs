//! The lists of probes and events that are built into the binary.

use std::sync::LazyLock;

use serde::Deserialize;

use super::{Config, Invalid, events::Event, probes::Probe};
use crate::model::text::did_you_mean;

/// One of the files in `config/presets/`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    #[serde(skip)]
    pub name: &'static str,
    pub description: String,
    #[serde(default)]
    pub probes: Vec<Probe>,
    #[serde(default)]
    pub events: Vec<Event>,
}

impl Preset {
    /// What it times and counts.
    pub fn subjects(&self) -> Vec<String> {
        let events = self.events.iter().map(|entry| entry.patterns.to_string());
        self.probes.iter().map(Probe::subject).chain(events).collect()
    }
}

/// All of them.
pub fn all() -> &'static [Preset] {
    macro_rules! files {
        ($($name:literal),*) => {
            [$(($name, include_str!(concat!("../../../config/presets/", $name, ".yml")))),*]
        };
    }
    static PRESETS: LazyLock<Vec<Preset>> = LazyLock::new(|| {
        let read = |(name, text): (&'static str, &str)| Preset {
            name,
            ..serde_yaml::from_str(text).expect("a built-in preset is valid")
        };
        files!["receive", "tcp", "retransmits", "block", "disk", "filesystem", "nfs", "nfsd", "crashes"]
            .map(read)
            .into()
    });
    &PRESETS
}

pub(super) fn chosen(config: &Config) -> impl Iterator<Item = &'static Preset> {
    config.presets.iter().filter_map(|name| all().iter().find(|preset| preset.name == name))
}

/// The entries in order, where a later one takes the place of an earlier one of the same name.
pub(super) fn merged<'a, T: Clone + 'a>(
    entries: impl Iterator<Item = &'a T>,
    name: impl Fn(&T) -> String,
) -> Vec<T> {
    let mut merged: Vec<(String, T)> = Vec::new();
    for (own, entry) in entries.map(|entry| (name(entry), entry.clone())) {
        match merged.iter_mut().find(|(earlier, _)| *earlier == own) {
            Some((_, earlier)) => *earlier = entry,
            None => merged.push((own, entry)),
        }
    }
    merged.into_iter().map(|(_, entry)| entry).collect()
}

pub(super) fn validate(names: &[String]) -> Result<(), Invalid> {
    let known: Vec<_> = all().iter().map(|preset| preset.name).collect();
    let Some((index, name)) = names.iter().enumerate().find(|(_, name)| !known.contains(&name.as_str()))
    else {
        return Ok(());
    };
    let problem = format!("no preset {name:?} among {}{}", known.join(", "), did_you_mean(name, &known));
    Err(Invalid::at(format!("presets[{index}]"), problem))
}

#[cfg(test)]
mod tests {
    use crate::config::{events, probes};

    #[test]
    fn every_preset_is_valid() {
        for preset in super::all() {
            probes::validate(&preset.probes).and(events::validate(&preset.events)).expect(preset.name);
        }
    }
}
