//! What holds on every kernel. The workload times its own waits, and reads its run-queue wait from `schedstat`.

mod accounts;
mod profiles;
pub mod rig;
mod serve;
