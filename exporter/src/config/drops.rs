//! The `drops` section.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    value::{Count, Span, within},
};

/// The longest name of a network interface.
const INTERFACE_BYTES: usize = 15;

/// Dropped packets, and the timing of the NET_RX softirq.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Drops {
    /// Whether anything in this section runs.
    pub enabled: bool,
    /// Whether each drop's reason is taken from the `kfree_skb` tracepoint. If not, drops come from
    /// the kernel's counters alone, as on a kernel without drop reasons.
    pub reasons: bool,
    /// The most stacks of drops that are taken in a second; 0 for none.
    pub stacks_per_second: Count<0, 10_000>,
    /// Whether the wait for NET_RX, and each CPU's time in it, are measured.
    pub net_rx_timing: bool,
    /// The interfaces by which packets enter the node; `*` at the end matches any rest. By default
    /// the physical devices, else the one with the default route.
    pub uplinks: Vec<String>,
    /// Classes that replace the default ones, by reason: `{NO_SOCKET: loss}`.
    pub classes: BTreeMap<String, Class>,
    /// The most series of drops, past which they fold into overflow series.
    pub max_series: Count<20, 100_000>,
    /// How long the series of an interface that has vanished are kept.
    pub forget_after: Span,
    /// How long a new series of losses stays 0 after a scraper first reads it. If several scrapers
    /// look alike, as behind a proxy, set it to their longest interval, so that each sees the first burst.
    pub zero_for: Span,
}

/// What a drop means to an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// A packet that somebody wanted.
    Loss,
    /// Dropped because a rule said so.
    Policy,
    /// Nobody wanted it, or it was a duplicate.
    Benign,
}

impl Class {
    /// The value of the `class` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::Policy => "policy",
            Self::Benign => "benign",
        }
    }
}

impl Default for Drops {
    fn default() -> Self {
        Self {
            enabled: true,
            reasons: true,
            stacks_per_second: Count(200),
            net_rx_timing: true,
            uplinks: Vec::new(),
            classes: BTreeMap::new(),
            max_series: Count(300),
            forget_after: Span::seconds(120),
            zero_for: Span::seconds(0),
        }
    }
}

impl Drops {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        within("drops.forget_after", self.forget_after, Span::seconds(1)..=Span::seconds(86_400))?;
        within("drops.zero_for", self.zero_for, Span::seconds(0)..=Span::seconds(300))?;
        for (index, pattern) in self.uplinks.iter().enumerate() {
            let name = pattern.strip_suffix('*').unwrap_or(pattern);
            if pattern.is_empty() || name.len() > INTERFACE_BYTES || name.contains(['/', ' ', '*']) {
                let problem =
                    "this cannot name an interface; write a name from `ip link`, or its start and `*`";
                return Err(Invalid::at(format!("drops.uplinks[{index}]"), problem));
            }
        }
        for reason in self.classes.keys() {
            let label = reason.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            let label = label.trim_start_matches("SKB_DROP_REASON_");
            if label != reason {
                let problem = format!("write the reason as the `reason` label has it: {label}");
                return Err(Invalid::at(format!("drops.classes.{reason}"), problem));
            }
        }
        Ok(())
    }
}
