//! Pyroscope's query API, in protobuf and in JSON.

mod flame_graph;
mod json;
mod messages;
pub mod profile;

pub use self::{flame_graph::FlameGraph, messages::*};
