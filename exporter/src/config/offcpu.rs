//! The `offcpu` section.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    value::{Span, within},
};

/// Stacks of threads that wait.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OffCpu {
    /// Whether the waits of all targets are profiled all the time.
    pub enabled: bool,
    /// Shorter waits are left out.
    pub min: Span,
}

impl Default for OffCpu {
    fn default() -> Self {
        Self { enabled: false, min: Span(Duration::from_millis(1)) }
    }
}

impl OffCpu {
    /// Checks what the types cannot. The flag is checked with it too.
    pub fn validate(&self) -> Result<(), Invalid> {
        within("offcpu.min", self.min, Span(Duration::ZERO)..=Span::seconds(3600))
    }
}
