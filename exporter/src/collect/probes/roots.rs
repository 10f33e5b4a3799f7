//! The roots in which a probe's binary is looked for.

use std::{
    cell::OnceCell,
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    arch,
    files::{Located, Root},
    host::Host,
};

/// Where a name without a directory is looked for.
const DIRECTORIES: [&str; 10] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
    arch::LIBRARY_DIRECTORY,
    "/usr/lib64",
    "/usr/lib",
    "/lib",
];

/// The root of each other mount namespace, found at most once for a batch of probes.
pub struct Roots {
    host: Host,
    found: OnceCell<Vec<Root>>,
}

/// A file, and how it was reached.
pub struct Found {
    pub located: Located,
    pub path: PathBuf,
    pub root: Root,
}

impl Roots {
    /// Looks for nothing yet.
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), found: OnceCell::new() }
    }

    /// The binary in pilotlight's own root, where its path may lead through `/proc`.
    pub fn in_own(binary: &Path) -> Option<Found> {
        paths(binary)
            .find_map(|path| Some(Found { located: Located::follow(&path).ok()?, path, root: Root::own() }))
    }

    /// The binary in each of the others.
    pub fn in_others(&self, binary: &Path) -> impl Iterator<Item = Found> {
        self.all().iter().filter_map(|root| {
            paths(binary)
                .find_map(|path| Some(Found { located: root.locate(&path).ok()?, path, root: root.clone() }))
        })
    }

    fn all(&self) -> &[Root] {
        self.found.get_or_init(|| {
            let namespace =
                |process: &str| fs::read_link(self.host.proc(format_args!("{process}/ns/mnt"))).ok();
            let mut seen: BTreeSet<_> = namespace("self").into_iter().collect();
            let is_first =
                |pid: &u32| namespace(&pid.to_string()).is_some_and(|namespace| seen.insert(namespace));
            self.host.pids().filter(is_first).map(|pid| self.host.root_of(pid)).collect()
        })
    }
}

fn paths(binary: &Path) -> impl Iterator<Item = PathBuf> {
    let directories: &[&str] = if binary.is_absolute() { &["/"] } else { &DIRECTORIES };
    directories.iter().map(move |directory| Path::new(directory).join(binary))
}
