//! Where things are, and names that cannot collide with another run's.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

/// The root of the repository.
pub fn checkout() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().expect("the tests crate is in a workspace")
}

/// Cargo's output directory for the running profile, such as `target/debug`.
pub fn target_dir() -> PathBuf {
    let program = env::current_exe().expect("this program's path");
    let directory = program.parent().expect("a program is in a directory");
    match directory.parent() {
        Some(profile) if directory.ends_with("deps") => profile.to_owned(),
        _ => directory.to_owned(),
    }
}

/// The binary under test: `$PILOTLIGHT_BIN`, else the one built beside the tests.
pub fn pilotlight_binary() -> PathBuf {
    let binary = env::var_os("PILOTLIGHT_BIN").map_or_else(|| target_dir().join("pilotlight"), Into::into);
    assert!(binary.is_file(), "{} is not built; run the tests with `make test ONLY=...`", binary.display());
    binary
}

/// The download cache that all checkouts share.
pub fn cache_dir() -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    variable("PILOTLIGHT_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("pilotlight")))
        .or_else(|| Some(variable("HOME")?.join(".cache/pilotlight")))
        .expect("HOME is set")
}

/// A name unique on this machine. With a prefix of up to five bytes it fits the 15 bytes of a
/// process or interface name.
pub fn unique_name(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let serial = NEXT.fetch_add(1, Ordering::Relaxed);
    format!("{prefix}{:x}n{serial:x}", std::process::id())
}
