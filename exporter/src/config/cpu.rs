//! The `cpu` section.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::value::{Count, Size};

/// CPU stacks, and how all stacks are named.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cpu {
    /// Whether CPU stacks are sampled.
    pub enabled: bool,
    /// Samples a second on each CPU.
    pub frequency: Count<1, 1000>,
    /// The most of a user stack that is copied, from 8KiB to 256KiB.
    pub stack_bytes: Size,
    /// Whether frames get inlined functions, files and lines where DWARF exists.
    pub source_lines: bool,
    /// Folders searched for debug files, after `/usr/lib/debug`.
    pub debug_dirs: Vec<PathBuf>,
    /// debuginfod servers to ask for missing debug files. None is asked by default.
    pub debuginfod: Vec<String>,
}

impl Default for Cpu {
    fn default() -> Self {
        Self {
            enabled: true,
            frequency: Count(19),
            stack_bytes: Size(64 << 10),
            source_lines: true,
            debug_dirs: Vec::new(),
            debuginfod: Vec::new(),
        }
    }
}
