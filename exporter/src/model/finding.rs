//! Why packets were lost. The JSON of these types is what `explain` prints, and what incidents store.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::time::as_seconds;

/// The findings of one stretch of time on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub node: String,
    /// What was asked for, or as much of that as is recorded.
    #[serde(with = "as_seconds")]
    pub from: SystemTime,
    #[serde(with = "as_seconds")]
    pub until: SystemTime,
    /// The most packets first.
    pub findings: Vec<Finding>,
    /// What the reader should know of the report as a whole, such as why it is empty.
    pub notes: Vec<String>,
}

/// One victim's loss, and its cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The same for as long as the loss goes on. It is also that of its incident.
    pub id: String,
    pub cause: String,
    /// `headline`, the time and `why` together.
    pub summary: String,
    /// Who lost how many packets, with no full stop.
    pub headline: String,
    pub why: String,
    pub packets: u64,
    #[serde(with = "as_seconds")]
    pub from: SystemTime,
    #[serde(with = "as_seconds")]
    pub until: SystemTime,
    pub victim: Victim,
    /// The packets, by drop reason.
    pub reasons: BTreeMap<String, u64>,
    pub evidence: Vec<Evidence>,
    pub fix: String,
}

/// Whose the packets were. What is not known is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Victim {
    pub comm: Option<String>,
    pub pid: Option<u32>,
    pub protocol: Option<String>,
    pub port: Option<u16>,
    pub netns: Option<String>,
    pub interface: Option<String>,
    pub namespace: Option<String>,
    pub pod: Option<String>,
}

/// One thing that was measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    pub text: String,
    /// The figures in the text.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, Value>,
    /// The root first. Kernel functions end in `_[k]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<String>,
    /// Where all the stacks are that `stack` is one of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<ProfileLink>,
}

/// The stacks at `/debug/pprof/ROUTE?selector=SELECTOR`, in the finding's time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileLink {
    pub route: String,
    pub selector: String,
}

impl Finding {
    /// The cause of a finding whose evidence does not decide.
    pub const UNKNOWN: &str = "unknown";
    /// The time format with which an id begins.
    pub const START_OF_ID: &str = "%Y%m%dT%H%M%SZ-";
    /// A loss that pauses for longer than this has ended.
    pub const PAUSE: Duration = Duration::from_secs(5);

    /// Whether both are of the same loss, which may have been seen for longer in one of them.
    pub fn is_of_same_loss(&self, other: &Self) -> bool {
        let victim = |finding: &Self| finding.id.rsplit('-').next().map(str::to_owned);
        victim(self) == victim(other) && self.from < other.until && other.from < self.until
    }
}

impl Evidence {
    /// A sentence.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// The same, with one more figure.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.values.insert(name.to_owned(), value.into());
        self
    }
}
