//! The roots in which a probe's binary is looked for.

use std::{
    cell::OnceCell,
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use pilotlight_bpf::process_log::Region;

use crate::{
    arch,
    files::{Located, Root},
    host::{Host, files::locate_mapped},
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
    /// Processes, with the names of the files that they run.
    programs: OnceCell<Vec<(u32, PathBuf)>>,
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
        Self { host: host.clone(), found: OnceCell::new(), programs: OnceCell::new() }
    }

    /// The binary in pilotlight's own root, where its path may lead through `/proc`.
    pub fn in_own(binary: &Path) -> Option<Found> {
        paths(binary)
            .find_map(|path| Some(Found { located: Located::follow(&path).ok()?, path, root: Root::own() }))
    }

    /// The binary in each of the others; and for a name alone, the running programs that have it, wherever they lie.
    pub fn in_others(&self, binary: &Path) -> impl Iterator<Item = Found> {
        let programs =
            if binary.is_absolute() { &[] } else { &self.programs.get_or_init(|| self.list_programs())[..] };
        let running = programs
            .iter()
            .filter(move |(_, name)| name == binary)
            .filter_map(|(pid, _)| Self::program_of(&self.host, *pid));
        self.all().iter().filter_map(|root| Self::within(root, binary)).chain(running)
    }

    /// The one file that a name stands for: that of a process if there is one, else the nearest.
    pub fn nearest(&self, binary: &Path, pid: Option<u32>) -> Option<Found> {
        let is_named = |found: &Found| found.path.file_name() == Some(binary.as_os_str());
        let of_process = |pid| {
            Self::program_of(&self.host, pid)
                .filter(is_named)
                .or_else(|| Self::within(&self.host.root_of(pid), binary))
        };
        pid.and_then(of_process).or_else(|| Self::in_own(binary)).or_else(|| self.in_others(binary).next())
    }

    /// The file that a process runs.
    pub fn program_of(host: &Host, pid: u32) -> Option<Found> {
        let link = host.proc(format_args!("{pid}/exe"));
        Some(Found {
            path: fs::read_link(&link).ok()?,
            located: Located::follow(&link).ok()?,
            root: host.root_of(pid),
        })
    }

    /// The file that a process has mapped there.
    pub fn mapped_by(host: &Host, pid: u32, region: &Region) -> Option<Found> {
        let located = locate_mapped(host, region, pid)?;
        Some(Found { path: located.path(), located, root: host.root_of(pid) })
    }

    fn within(root: &Root, binary: &Path) -> Option<Found> {
        paths(binary)
            .find_map(|path| Some(Found { located: root.locate(&path).ok()?, path, root: root.clone() }))
    }

    /// One process for each path in each mount namespace.
    fn list_programs(&self) -> Vec<(u32, PathBuf)> {
        let (link, mut seen) =
            (|pid, name| fs::read_link(self.host.proc(format_args!("{pid}/{name}"))).ok(), BTreeSet::new());
        let program = |pid: u32| {
            let path = link(pid, "exe")?;
            Some((pid, path.file_name()?.into())).filter(|_| seen.insert((path, link(pid, "ns/mnt"))))
        };
        self.host.pids().filter_map(program).collect()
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
