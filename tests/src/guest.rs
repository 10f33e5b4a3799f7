//! What `tests/guest/run` tells the programs it runs.

use std::path::PathBuf;
use std::{env, fs};

/// The kernel of the guest this test runs in.
#[derive(Debug)]
pub struct GuestKernel {
    /// `6.1`, `6.12` or `6.12-rt`.
    pub series: String,
    /// What `uname -r` prints.
    pub release: String,
    /// The Debian package, such as `linux-image-6.1.0-37-cloud-amd64`.
    pub package: String,
    /// The package's exact version.
    pub version: String,
    /// Where the package is unpacked; see `tests/guest/kernel`.
    pub directory: PathBuf,
}

/// Fails unless this is a disposable guest. Call it before touching the whole machine.
#[track_caller]
pub fn assert_in_guest() {
    assert!(
        env::var_os("PILOTLIGHT_GUEST").is_some(),
        "this test changes the whole machine and runs only in a guest: use `make test ONLY=...`"
    );
}

/// Describes the guest's kernel; fails outside a guest.
#[track_caller]
pub fn guest_kernel() -> GuestKernel {
    assert_in_guest();
    let variable = |name| env::var(name).expect("set by the guest runner");
    let directory = PathBuf::from(variable("PILOTLIGHT_GUEST_KERNEL"));
    let fact = |name| {
        let text = fs::read_to_string(directory.join(name)).expect("the kernel's description");
        text.trim().to_owned()
    };
    GuestKernel {
        series: variable("PILOTLIGHT_GUEST"),
        release: fact("release"),
        package: fact("package"),
        version: fact("version"),
        directory,
    }
}
