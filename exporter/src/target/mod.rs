//! What runs on the node: processes, their mappings, cgroups and pods, and the filters on them.

pub mod kernel;
pub mod place;
mod root;

pub use root::Root;
