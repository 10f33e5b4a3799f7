//! The tests of the receive path that run both on this machine and in the guests.

pub mod rig;
mod sharing;

mod alone {
    mod budget;
    mod polling;
}
