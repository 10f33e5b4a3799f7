//! The recent windows.

mod history;

pub use history::{Cursor, History, Snapshot};
