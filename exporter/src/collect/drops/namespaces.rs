//! The node's network namespaces, their names and their pods. Nothing here keeps one alive.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::sched::{CloneFlags, setns};

use super::links::Netlink;
use crate::{
    host::workloads::Workloads,
    model::{Labels, text::printable},
};

/// The `netns` label of the node's own namespace.
pub const HOST: &str = "host";
const MOST_NAMESPACES: usize = 4096;
/// How many of a namespace's processes are asked for their pod.
const WITNESSES: usize = 4;
/// Where `ip netns` and the container runtimes give namespaces names: ours, and the host's.
const NAME_FOLDERS: [&str; 2] = ["/run/netns", "/proc/1/root/run/netns"];
const RESCAN: Duration = Duration::from_secs(60);
/// A pod's name can be found a little later than its namespace.
const RESCAN_WHILE_NAMELESS: Duration = Duration::from_secs(5);

/// Where a packet was dropped or received. What is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DropLocation {
    pub netns: String,
    pub interface: String,
    pub namespace: String,
    pub pod: String,
}

impl DropLocation {
    /// The same namespace and pod, at an interface.
    pub fn at(&self, interface: &str) -> Self {
        Self { interface: interface.to_owned(), ..self.clone() }
    }

    /// `labels` with those of the place.
    pub fn label(&self, labels: Labels) -> Labels {
        let labels = labels.with("netns", &self.netns).with("interface", &self.interface);
        labels.with("namespace", &self.namespace).with("pod", &self.pod)
    }
}

/// A way into a namespace, for as long as it lasts.
#[derive(Clone, Debug)]
pub struct Namespace {
    pub inode: u64,
    pub location: DropLocation,
    /// `/proc/PID/ns/net`, or a file that the namespace is mounted on.
    handle: PathBuf,
    /// `/proc/PID/net`, if a process lives in it.
    files: Option<PathBuf>,
    found: Instant,
}

impl Namespace {
    fn new(inode: u64, handle: PathBuf, files: Option<PathBuf>) -> Self {
        let location = DropLocation { netns: inode.to_string(), ..DropLocation::default() };
        Self { inode, location, handle, files, found: Instant::now() }
    }

    fn of_process(process: &str) -> Option<Self> {
        let handle = PathBuf::from(format!("/proc/{process}/ns/net"));
        Some(Self::new(inode_of(&handle)?, handle, Some(format!("/proc/{process}/net").into())))
    }

    fn is_reachable(&self) -> bool {
        inode_of(&self.handle) == Some(self.inode)
    }

    /// The texts of files in the namespace's `/proc/net`; `None` if it is gone or closed to us.
    pub fn read(&self, names: &[&str]) -> Option<Vec<String>> {
        let read = |folder: &Path| {
            let text =
                |name| fs::read(folder.join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            // Only the first has to exist: IPv6 may be left out of the kernel.
            let first = text(names.first()?).ok()?;
            Some(
                [first]
                    .into_iter()
                    .chain(names[1..].iter().map(|name| text(name).unwrap_or_default()))
                    .collect(),
            )
        };
        let texts = match &self.files {
            Some(folder) => read(folder),
            None => self.enter(|| read(Path::new("/proc/thread-self/net"))).ok()?,
        };
        // The process may have moved on, and its PID may have been used again.
        texts.filter(|_| self.is_reachable())
    }

    /// Runs `job` on a thread that ends inside the namespace. It takes `CAP_SYS_ADMIN`.
    fn enter<T: Send>(&self, job: impl FnOnce() -> T + Send) -> io::Result<T> {
        let handle = File::open(&self.handle)?;
        let inside = || setns(&handle, CloneFlags::CLONE_NEWNET).map(|()| job());
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, inside)?;
            Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    }

    /// The node's namespace, with a route socket in it: that of process 1 if it can be entered,
    /// else our own.
    pub fn host() -> io::Result<(Self, Netlink)> {
        let own = Self::of_process("self").ok_or_else(|| io::Error::other("/proc is not mounted"))?;
        let first = Self::of_process("1").filter(|first| first.inode != own.inode);
        let entered = first.and_then(|first| Some((first.enter(Netlink::open).ok()?.ok()?, first)));
        let (netlink, mut host) = match entered {
            Some(entered) => entered,
            None => (Netlink::open()?, own),
        };
        host.location.netns = HOST.to_owned();
        Ok((host, netlink))
    }
}

fn inode_of(handle: &Path) -> Option<u64> {
    fs::metadata(handle).ok().map(|metadata| metadata.ino())
}

/// The namespaces other than the host's, as last found.
pub struct Namespaces {
    workloads: Arc<Workloads>,
    pub host: Namespace,
    others: BTreeMap<u64, Namespace>,
    /// The cookies of those that dropped packets and could not be found.
    unfindable: HashSet<u32>,
    scanned: Option<Instant>,
}

impl Namespaces {
    /// Knows only the host's so far.
    pub fn new(workloads: Arc<Workloads>, host: Namespace) -> Self {
        Self { workloads, host, others: BTreeMap::new(), unfindable: HashSet::new(), scanned: None }
    }

    /// The current ones. `changed` says that there is reason to look for new ones.
    pub fn list(&mut self, changed: bool) -> Vec<Namespace> {
        let nameless =
            self.others.values().any(|one| one.location.pod.is_empty() && one.found.elapsed() < RESCAN);
        let interval = if nameless { RESCAN_WHILE_NAMELESS } else { RESCAN };
        if changed
            || self.scanned.is_none_or(|scanned| scanned.elapsed() > interval)
            || !self.others.values().all(Namespace::is_reachable)
        {
            self.scan();
        }
        self.others.values().cloned().collect()
    }

    /// The victim of a drop: the pod of its socket's `cgroup`, else of its namespace. A scan that
    /// began after `dropped_by` is not repeated, however many namespaces it failed to find.
    pub fn victim(&mut self, inode: u64, cookie: u32, cgroup: u64, dropped_by: Instant) -> DropLocation {
        if inode == 0 {
            return DropLocation::default();
        }
        if inode == self.host.inode {
            // A socket knows only its cgroup in the unified hierarchy.
            let usable = cgroup != 0 && self.workloads.controller().is_none();
            let place = if usable { self.workloads.of_cgroup(cgroup) } else { Arc::default() };
            return DropLocation {
                namespace: place.namespace.clone(),
                pod: place.pod.clone(),
                ..self.host.location.clone()
            };
        }
        if self.scanned.is_none_or(|scanned| scanned < dropped_by)
            && !self.unfindable.contains(&cookie)
            && !self.others.get(&inode).is_some_and(Namespace::is_reachable)
        {
            self.scan();
        }
        if let Some(known) = self.others.get(&inode) {
            return known.location.clone();
        }
        if self.unfindable.len() >= MOST_NAMESPACES {
            self.unfindable.clear();
        }
        self.unfindable.insert(cookie);
        DropLocation { netns: inode.to_string(), ..DropLocation::default() }
    }

    fn scan(&mut self) {
        self.scanned = Some(Instant::now());
        let mut found = self.inhabited();
        self.add_named(&mut found);
        for (inode, namespace) in &mut found {
            if let Some(known) =
                self.others.get(inode).filter(|known| known.location.netns == namespace.location.netns)
            {
                namespace.found = known.found;
            }
        }
        self.others = found;
    }

    fn inhabited(&self) -> BTreeMap<u64, Namespace> {
        let mut found: BTreeMap<u64, (Namespace, usize)> = BTreeMap::new();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()) {
            let Some(own) = Namespace::of_process(&pid.to_string()) else { continue };
            if own.inode == self.host.inode || found.len() >= MOST_NAMESPACES {
                continue;
            }
            let (namespace, asked) = found.entry(own.inode).or_insert((own, 0));
            if namespace.location.pod.is_empty() && *asked < WITNESSES {
                let place = self.workloads.of_process(pid);
                (namespace.location.namespace, namespace.location.pod) =
                    (place.namespace.clone(), place.pod.clone());
                *asked += 1;
            }
        }
        found.into_iter().map(|(inode, (namespace, _))| (inode, namespace)).collect()
    }

    fn add_named(&self, found: &mut BTreeMap<u64, Namespace>) {
        let Ok(nsfs) = fs::metadata(&self.host.handle).map(|metadata| metadata.dev()) else { return };
        let entries = NAME_FOLDERS.into_iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries.take(2 * MOST_NAMESPACES) {
            let mounted = fs::metadata(entry.path()).ok().filter(|metadata| metadata.dev() == nsfs);
            let Some(inode) =
                mounted.map(|metadata| metadata.ino()).filter(|&inode| inode != self.host.inode)
            else {
                continue;
            };
            let namespace = found.entry(inode).or_insert_with(|| Namespace::new(inode, entry.path(), None));
            let name = printable(entry.file_name().as_encoded_bytes());
            if name != HOST {
                namespace.location.netns = name;
            }
        }
    }
}
