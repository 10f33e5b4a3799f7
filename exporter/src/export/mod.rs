//! Encoders. They see only the model.

pub mod batch;
pub mod bundle;
pub mod columns;
pub mod exposition;
pub mod findings;
pub mod flamegraph;
pub mod folded;
pub mod gzip;
pub mod latency;
pub mod lines;
pub mod otlp;
pub mod pprof;
pub mod pyroscope;
pub mod querier;
pub mod report;
pub mod selector;
mod table;
pub mod tasks;
#[cfg(test)]
pub mod tests;
pub mod trace;
pub mod tree;
pub mod usdt;
pub mod windows;
