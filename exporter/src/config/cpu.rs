//! The `cpu` section.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    value::{Count, Size, within},
};
use crate::model::Language;

/// CPU stacks, and how all stacks are named.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cpu {
    /// Whether CPU stacks are sampled.
    pub enabled: bool,
    /// Samples a second on each CPU.
    pub frequency: Count<1, 10_000>,
    /// The most of a user stack that is copied, from 8KiB to 256KiB.
    pub stack_bytes: Size,
    /// Whether frames get inlined functions, files and lines where DWARF exists.
    pub source_lines: bool,
    /// The language runtimes whose functions are named.
    pub runtimes: Vec<Language>,
    /// Whether stacks keep the native frames with which those runtimes interpret code and pass calls on.
    pub dispatch_frames: bool,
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
            runtimes: Language::ALL.into(),
            dispatch_frames: false,
            debug_dirs: Vec::new(),
            debuginfod: Vec::new(),
        }
    }
}

impl Cpu {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        const PAGE: u64 = 4 << 10;
        within("cpu.stack_bytes", self.stack_bytes, Size(8 << 10)..=Size(256 << 10))?;
        if !self.stack_bytes.0.is_multiple_of(PAGE) {
            let rounded = Size(self.stack_bytes.0.next_multiple_of(PAGE));
            let problem = format!("stacks are copied in pages of 4KiB; write {rounded}");
            return Err(Invalid::at("cpu.stack_bytes", problem));
        }
        let is_url = |server: &String| server.starts_with("http://") || server.starts_with("https://");
        match self.debuginfod.iter().position(|server| !is_url(server)) {
            Some(index) => Err(Invalid::at(
                format!("cpu.debuginfod[{index}]"),
                "write a URL that starts with http:// or https://",
            )),
            None => Ok(()),
        }
    }
}
