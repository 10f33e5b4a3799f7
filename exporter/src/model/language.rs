//! The language runtimes whose functions are named.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A language runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    Jvm,
    Node,
    Ruby,
    Php,
}

impl Language {
    pub const ALL: [Self; 5] = [Self::Python, Self::Jvm, Self::Node, Self::Ruby, Self::Php];

    /// As the config spells it.
    pub fn name(self) -> &'static str {
        ["python", "jvm", "node", "ruby", "php"][self as usize]
    }

    /// OpenTelemetry's `profile.frame.type`.
    pub fn frame_type(self) -> &'static str {
        ["cpython", "jvm", "v8js", "ruby", "php"][self as usize]
    }
}
