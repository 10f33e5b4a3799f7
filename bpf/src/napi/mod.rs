//! Polling for packets outside the NET_RX softirq.

mod busy_poll;
mod spin;

pub use self::{busy_poll::BusyPollTimer, spin::SpinCheck};
