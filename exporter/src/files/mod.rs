//! Other people's files, read so that none can hang pilotlight.
//!
//! A thread that waits for a file system may never be woken, not even by SIGKILL, and then its process
//! cannot exit. Even closing a file can wait. So once [`isolate`] has been called, a second process does
//! all of that, and this one waits for each answer until a deadline. Before, as for a file that is named
//! on the command line, the calling thread does the same work itself and takes as long as it needs.

mod channel;
mod folder;
mod folder_session;
mod handles;
mod memory;
mod reader;
mod resolve;
mod session;
mod stalls;
mod wire;

pub use self::{
    channel::{attempt, runs_short, set_back, timeouts},
    folder::Folder,
    handles::{Located, Opened, Root},
    memory::{MEMORY_BYTES, MEMORY_RANGES, read_memory},
    reader::{SUBCOMMAND, isolate, reader_cpu_time, serve},
    wire::About,
};
