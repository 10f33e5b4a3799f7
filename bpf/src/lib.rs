//! pilotlight's BPF programs, and one typed owner for each. All of the project's `unsafe` is here.
#![allow(unsafe_code)]

/// Includes the skeleton that the build script made of `src/c/NAME.bpf.c`, as the module `skel`.
macro_rules! skeleton {
    ($name:literal) => {
        #[allow(clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn)]
        pub(crate) mod skel {
            include!(concat!(env!("OUT_DIR"), "/", $name, ".skel.rs"));
        }
    };
}

pub mod accounts;
pub mod allocator;
pub mod arch;
mod bells;
pub mod drops;
pub mod ethtool;
pub mod events;
mod instance;
pub mod kernel;
pub mod lines;
pub mod mapped;
pub mod napi;
pub mod offcpu;
mod perf;
pub mod probe;
pub mod process_log;
pub mod raw_sample;
pub mod readers;
pub mod realtime;
pub mod recipe;
pub mod resolver;
mod ring;
pub mod sampler;
pub mod shared;
pub mod stack_ring;
pub mod targets;
pub mod traps;
pub mod wakeups;

pub use instance::{Instance, all_map_bytes, map_bytes, route_libbpf_log};
pub use libbpf_rs;
pub use shared::Shared;
