//! The `export` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Invalid;
/// The `export` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Export {}
impl Export {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }
}
