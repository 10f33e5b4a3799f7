//! Time by source line or basic block.
//!
//! A [`TimedFunction`] is a function's code, with its line tables if there are any. A [`Graph`] divides it
//! into nodes and says where the probes go. A [`Session`] runs them and makes the report.

mod cost;
mod dwarf;
mod function;
mod graph;
mod inlined;
mod kernel;
mod module_file;
mod program;
mod resolve;
mod search;
mod session;
mod sites;
mod source;

pub use function::{Target, TimedFunction};
pub use graph::Graph;
pub use search::Search;
pub use session::Session;
pub use source::add_source_text;
