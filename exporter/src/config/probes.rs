//! The `probes` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, Invalid};
/// The `probes` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Probe {}
pub(super) fn validate(_: &Config) -> Result<(), Invalid> {
    Ok(())
}
