//! What runs on the node: processes, their mappings, cgroups and pods, and the filters on them.

pub mod files;
pub mod filter;
pub mod privilege;
pub mod processes;
pub mod workloads;
