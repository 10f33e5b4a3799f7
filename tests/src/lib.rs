//! The harness of pilotlight's end-to-end tests; `docs/testing.md` is its tour.
//!
//! Helpers panic with the cause rather than return errors, and everything they start is
//! stopped when its owner is dropped.

mod cgroup;
mod exporter;
mod folded;
mod guest;
pub mod http;
mod metrics;
mod netns;
mod paths;
mod process;
mod prometheus;
mod wait;
pub mod workloads;

pub use cgroup::Cgroup;
pub use exporter::{Exporter, pilotlight, run_pilotlight, start_one_shot};
pub use folded::{Folded, FoldedStack};
pub use guest::{GuestKernel, assert_in_guest, guest_kernel};
pub use metrics::{Histogram, Metrics, Sample};
pub use netns::NetNamespace;
pub use nix::sys::signal::Signal;
pub use paths::{cache_dir, checkout, pilotlight_binary, target_dir, unique_name};
pub use process::{Finished, Process, Undo, children_of, run, sh};
pub use prometheus::{Prometheus, PrometheusBuilder};
pub use wait::{PATIENCE, eventually, eventually_within, wait_until};
pub use workloads::{copy_program, private_workload, workload};
