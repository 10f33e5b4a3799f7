//! The result of `pilotlight lines`.

use serde::Serialize;

/// The time and the control flow of one function.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub function: String,
    pub calls: u64,
    pub lines: Vec<Line>,
    pub edges: Vec<Edge>,
    /// What one probe was measured to cost; the times are given without it.
    pub probe_cost_ns: u64,
    /// Calls that were not seen to return, so that their counts do not balance.
    pub unfinished: u64,
    /// Calls and edges for which there was no room.
    pub lost: u64,
    /// Whether the CPU limit kept the probes off for a part of the time.
    pub limited: bool,
    /// The probes' cost on the CPU where it was highest, as a share of the run's time.
    pub cpu_share: f64,
    pub refused: Vec<Refusal>,
}

/// Follows the name of a function that a line jumps to.
pub const UNTIMED: &str = "(tail call, not timed)";

/// A source line; or, without line tables, a basic block.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Line {
    pub id: u32,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// From the function's address to the first instruction; a cold part may lie before it.
    pub offset: i64,
    pub count: u64,
    pub avg_ns: u64,
    pub max_ns: u64,
    /// The offset as a debugger writes it: `+0x1c`, `f.cold+0x8`.
    pub place: String,
    /// The functions that it calls.
    pub callees: Vec<String>,
    pub source: Option<String>,
    /// Whether most time was spent here.
    pub costliest: bool,
}

/// How often one line followed another.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Edge {
    pub from: u32,
    /// `None` for a return.
    pub to: Option<u32>,
    pub count: u64,
}

/// An instruction at which the kernel would put no probe.
#[derive(Clone, Debug, Serialize)]
pub struct Refusal {
    pub place: String,
    pub cause: String,
    /// Where the probe went instead.
    pub moved_to: Option<String>,
}

impl Line {
    /// The time of all visits.
    pub fn total_ns(&self) -> u64 {
        self.avg_ns.saturating_mul(self.count)
    }
}
