//! The window clock, the windows that are being filled, the history of those that are closed, and the data folder.

mod calls;
mod capture;
mod cursor;
mod history;
mod incidents;
mod interner;
mod memory;
mod merge;
mod queries;
mod recorder;
mod schedule;
pub mod store;
mod tally;
mod thin;
mod timer;

pub use cursor::Cursor;
pub use history::{History, Snapshot, Vocabulary};
pub use queries::Detail;
pub use recorder::{Contributor, Recorder, Settings};
pub use tally::{Entry, Extent};
pub use timer::WindowTimer;
