//! Builds everything in `tests/workloads/`; `tests/run` calls it before booting a guest.

fn main() {
    pilotlight_tests::workloads::build_all();
}
