//! What runs on the node: processes, their mappings, cgroups and pods.
//!
//! Only [`Host`] knows where `/proc` and `/sys` are and what time it is, so a test can put a folder of
//! fixtures and a clock of its own in their place.

pub mod copied_code;
pub mod files;
mod machine;
pub mod modules;
pub mod napi_threads;
pub mod privilege;
pub mod processes;
pub mod workloads;

pub use machine::{Host, own_cpu_time};
