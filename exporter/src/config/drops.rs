//! The `drops` section.

use schemars::JsonSchema;
use serde::Deserialize;

/// The `drops` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Drops {}
