//! Time by source line or basic block.
//!
//! A [`Subject`] is a function's code, with its line tables if there are any. A [`Graph`] divides it
//! into nodes and says where the probes go. A [`Session`] runs them and makes the report.

mod cost;
mod debug_file;
mod dwarf;
mod graph;
mod inlined;
mod kernel;
mod module_file;
mod program;
mod session;
mod sites;
mod source;
mod subject;
mod symbols;

pub use debug_file::DebugSearch;
pub use graph::Graph;
pub use session::Session;
pub use source::add_source_text;
pub use subject::{Subject, Target};
