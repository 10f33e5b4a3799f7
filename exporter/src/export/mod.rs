//! Encoders. They see only the model.

pub mod columns;
pub mod exposition;
pub mod flamegraph;
pub mod folded;
pub mod gzip;
pub mod latency;
pub mod lines;
pub mod pprof;
pub mod report;
pub mod selector;
mod table;
pub mod time;
