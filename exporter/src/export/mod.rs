//! Encoders. They see only the model.

pub mod columns;
pub mod latency;
pub mod lines;
pub mod report;
