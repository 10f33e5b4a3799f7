//! The `limits` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    value::{Count, Share, Size, within},
};

/// What pilotlight may cost.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The share of the machine, the hooks' cost included; or `off`.
    pub cpu: Share,
    /// The hooks' cost on any one CPU; or `off`.
    pub cpu_per_core: Share,
    /// The process and its BPF maps together. By default 64MiB, and 2MiB more for each CPU past 8.
    pub memory: Size,
    /// The most series, past which values fold into overflow series.
    pub series: Count<100, 1_000_000>,
}

impl Default for Limits {
    fn default() -> Self {
        let cpus = pilotlight_bpf::kernel::possible_cpus() as u64;
        Self {
            cpu: Share(Some(0.01)),
            cpu_per_core: Share(Some(0.05)),
            memory: Size((64 + 2 * cpus.saturating_sub(8)) << 20),
            series: Count(10_000),
        }
    }
}

impl Limits {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        within("limits.memory", self.memory, Size(16 << 20)..=Size(1 << 40))
    }
}
