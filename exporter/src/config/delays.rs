//! The `delays` section.

use schemars::JsonSchema;
use serde::Deserialize;

/// How long each container and unit waits for a CPU, for its quota and for I/O.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Delays {
    /// Whether the kernel's accounts are read at each scrape.
    pub enabled: bool,
}

impl Default for Delays {
    fn default() -> Self {
        Self { enabled: true }
    }
}
