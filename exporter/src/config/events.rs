//! The `events` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Invalid;
/// The `events` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Event {}
pub(super) fn validate(_: &[Event]) -> Result<(), Invalid> {
    Ok(())
}
