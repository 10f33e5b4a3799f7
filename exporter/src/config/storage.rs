//! The `storage` section.

use std::{ffi::OsString, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    value::{Size, Span, within},
};

/// The data folder, in which windows and incidents outlast the process.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// By default `STATE_DIRECTORY` from the environment. Without either, the history is in memory only.
    pub dir: Option<PathBuf>,
    /// The most that the folder takes.
    pub max_size: Size,
    /// How long windows and incidents are kept, if they fit.
    pub retention: Span,
}

impl Default for Storage {
    fn default() -> Self {
        Self { dir: None, max_size: Size(512 << 20), retention: Span::seconds(7 * 86_400) }
    }
}

impl Storage {
    /// The folder, given the value of `STATE_DIRECTORY`. systemd puts a list there if a unit has several.
    pub fn folder(&self, state_directory: Option<OsString>) -> Option<PathBuf> {
        let from_environment = || std::env::split_paths(&state_directory?).next();
        self.dir.clone().or_else(from_environment).and_then(|folder| std::path::absolute(folder).ok())
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        match self.dir.as_ref().map(|dir| dir.to_string_lossy()) {
            Some(dir) if dir.trim().is_empty() => {
                return Err(Invalid::at("storage.dir", "the path is empty; fill it in, or remove the key"));
            }
            Some(dir) if dir.starts_with(['~', '$']) => {
                return Err(Invalid::at(
                    "storage.dir",
                    "~ and variables are not expanded; write the whole path",
                ));
            }
            _ => {}
        }
        within("storage.max_size", self.max_size, Size(64 << 10)..=Size(1 << 40))?;
        within("storage.retention", self.retention, Span::seconds(1)..=Span::seconds(365 * 86_400))
    }
}
