//! The `server` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Invalid;
/// The `server` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Server {}
impl Server {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }
}
