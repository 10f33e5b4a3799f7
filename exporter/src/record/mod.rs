//! The window clock, the windows that are being filled, and the history of those that are closed.

mod calls;
mod capture;
mod history;
mod memory;
mod merge;
mod recorder;
mod schedule;
mod tally;
mod timer;

pub use history::{Cursor, History, Snapshot};
pub use recorder::{Contributor, Recorder, Settings};
pub use tally::{Entry, Extent};
pub use timer::WindowTimer;
