//! Follows the files that a probe's `binary` names, on the host and in containers.

use std::{
    cell::{Cell, OnceCell},
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata},
    io::ErrorKind,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use nix::sys::statfs::{FsType, fstatfs};
use pilotlight_bpf::probe::{UserSite, lease::Lease};

use super::{Down, sites};
use crate::{
    arch,
    binary::{Elf, Root},
    host::Host,
    model::SECOND,
    symbols::debug_file,
};

/// The most files that one probe is placed in.
const MAX_FILES: usize = 64;
/// How often containers are searched. pilotlight's own root is looked at every second.
const SEARCH_INTERVAL: u64 = 5 * SECOND;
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

impl Roots {
    /// Looks for nothing yet.
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), found: OnceCell::new() }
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

/// Tells files apart without their device, which differs for each overlay mount of one file.
/// Placing the same uprobes twice would count each call twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    content: [i64; 4],
    changed: [i64; 2],
}

impl Identity {
    fn of(file: &File) -> Option<Self> {
        let about: Metadata = file.metadata().ok()?;
        Some(Self {
            content: [about.ino() as i64, about.size() as i64, about.mtime(), about.mtime_nsec()],
            changed: [about.ctime(), about.ctime_nsec()],
        })
    }
}

/// A file that carries uprobes.
struct Probed {
    file: File,
    planned_for: Identity,
    lease: Option<Lease>,
    symbols: Vec<String>,
    ends_at_jump: bool,
    /// The process that was last found to have it mapped.
    user: Cell<Option<u32>>,
}

impl Probed {
    /// Whether any process has a file with its inode number mapped.
    fn is_mapped(&self, host: &Host) -> bool {
        let inode = self.planned_for.content[0].to_string();
        let has_it = |pid: &u32| {
            let maps = fs::read(host.proc(format_args!("{pid}/maps"))).unwrap_or_default();
            String::from_utf8_lossy(&maps).lines().any(|line| line.split(' ').nth(4) == Some(&inode))
        };
        self.user.set(self.user.get().filter(has_it).or_else(|| host.pids().find(has_it)));
        self.user.get().is_some()
    }

    fn is_being_rewritten(&self) -> bool {
        self.lease.as_ref().is_some_and(Lease::is_wanted)
            || Identity::of(&self.file).is_none_or(|now| now.content != self.planned_for.content)
    }
}

/// What places uprobes.
pub trait Placer {
    /// Probes `file`, known from now on as `id`.
    fn add(&self, id: u64, file: File, sites: Vec<UserSite>) -> Result<()>;
    /// Takes the uprobes out of a file.
    fn remove(&self, id: u64);
}

/// The files of one probe.
pub struct Binaries {
    path: PathBuf,
    function: String,
    probed: BTreeMap<u64, Probed>,
    /// Files that cannot be probed, and why. They are not read again until they change.
    refused: BTreeMap<Identity, String>,
    next_id: u64,
    own_file: Option<Identity>,
    /// When the containers were last searched, by the host's clock.
    searched: Option<u64>,
}

impl Binaries {
    /// Has found nothing yet.
    pub fn new(path: &Path, function: &str) -> Self {
        let (path, function) = (path.to_owned(), function.to_owned());
        Self {
            path,
            function,
            probed: BTreeMap::new(),
            refused: BTreeMap::new(),
            next_id: 0,
            own_file: None,
            searched: None,
        }
    }

    /// Probes the files that have appeared, and lets go of those that nothing can run any more.
    pub fn follow(&mut self, roots: &Roots, placer: &dyn Placer) {
        self.release(placer, Probed::is_being_rewritten);
        let own = self.locate(None);
        let own_file = own.as_ref().and_then(|(file, _)| Identity::of(file));
        let now = roots.host.clock.now();
        if own_file == self.own_file && self.searched.is_some_and(|time| now - time < SEARCH_INTERVAL) {
            return;
        }
        (self.own_file, self.searched) = (own_file, Some(now));

        let own = own.map(|found| (found, Root::own()));
        let others = roots.all().iter().filter_map(|root| Some((self.locate(Some(root))?, root.clone())));
        let mut found = BTreeMap::new();
        for ((file, path), root) in own.into_iter().chain(others) {
            if let Some(identity) = Identity::of(&file) {
                found.entry(identity).or_insert((file, path, root));
            }
        }
        self.refused.retain(|identity, _| found.contains_key(identity));
        // A file that was replaced stays probed for as long as a process runs it.
        let is_named =
            |probed: &Probed| Identity::of(&probed.file).is_some_and(|now| found.contains_key(&now));
        self.release(placer, |probed| !is_named(probed) && !probed.is_mapped(&roots.host));
        for (identity, (located, path, root)) in found {
            let is_known = self.refused.contains_key(&identity)
                || self.probed.values().any(|probed| Identity::of(&probed.file) == Some(identity));
            if !is_known && let Err(error) = self.probe(located, &path, root, placer) {
                self.refused.insert(identity, format!("{}: {error:#}", path.display()));
            }
        }
    }

    /// The symbols that are probed, or why none is.
    pub fn outcome(&self) -> Result<Vec<String>, Down> {
        let symbols: BTreeSet<_> =
            self.probed.values().flat_map(|probed| probed.symbols.iter().cloned()).collect();
        match self.refused.values().next() {
            _ if !symbols.is_empty() => Ok(symbols.into_iter().collect()),
            Some(error) => Err(Down::failed(error)),
            None => Err(Down::waiting(format!(
                "{} is not on the host or in any container, or is being written; the probe attaches when it appears",
                self.path.display()
            ))),
        }
    }

    /// The shortcomings of a probe that is up.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<String> =
            self.refused.values().take(3).map(|error| format!("not in every copy: {error}")).collect();
        if self.probed.values().any(|probed| probed.ends_at_jump) {
            warnings.push(
                "a call that ends by jumping through a pointer or to another file is timed up to that jump"
                    .into(),
            );
        }
        warnings
    }

    fn release(&mut self, placer: &dyn Placer, is_over: impl Fn(&Probed) -> bool) {
        self.probed.retain(|&id, probed| {
            let is_over = is_over(probed);
            if is_over {
                placer.remove(id);
                self.searched = None;
            }
            !is_over
        });
    }

    /// Resolves the path without opening the file. In our own root it may lead through `/proc`.
    fn locate(&self, root: Option<&Root>) -> Option<(File, PathBuf)> {
        let directories: &[&str] = if self.path.is_absolute() { &["/"] } else { &DIRECTORIES };
        directories.iter().map(|directory| Path::new(directory).join(&self.path)).find_map(|path| {
            let located = match root {
                Some(root) => root.locate(&path).map(File::from),
                None => File::options().read(true).custom_flags(libc::O_PATH).open(&path),
            };
            Some((located.ok()?, path))
        })
    }

    fn probe(&mut self, located: File, path: &Path, root: Root, placer: &dyn Placer) -> Result<()> {
        if self.probed.len() >= MAX_FILES {
            bail!("the probe is in {MAX_FILES} files already");
        }
        let file = Root::open_located(&located.into())?;
        let lease = Lease::take(&file);
        let is_busy = lease.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let is_being_written = is_busy && !is_remote(&file);
        let Some(planned_for) = Identity::of(&file).filter(|_| !is_being_written) else {
            self.searched = None;
            return Ok(());
        };
        let elf = Elf::from_file(file.try_clone()?)?;
        let plan = sites::plan(&elf, &elf, &self.function).or_else(|error| {
            let Some(debug) = debug_file::find(&elf, path, &[root], &[]) else { return Err(error) };
            sites::plan(&elf, &debug.elf, &self.function)
        })?;
        placer.add(self.next_id, file.try_clone()?, plan.sites)?;
        let probed = Probed {
            file,
            planned_for,
            lease: lease.ok(),
            symbols: plan.symbols,
            ends_at_jump: plan.ends_at_jump,
            user: Cell::new(None),
        };
        self.probed.insert(self.next_id, probed);
        self.next_id += 1;
        Ok(())
    }
}

/// NFS and SMB refuse a lease as if the file were being written, unless the server has granted one.
fn is_remote(file: &File) -> bool {
    const NFS_CIFS_SMB2: [i64; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    fstatfs(file)
        .is_ok_and(|about| NFS_CIFS_SMB2.iter().any(|&magic| about.filesystem_type() == FsType(magic as _)))
}
