//! The node's network namespaces, their names and their workloads.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use parking_lot::Mutex;

use super::namespace::Namespace;
use crate::{
    collect::drops::location::{DropLocation, HOST, Victim, may_replace},
    host::{Host, workloads::Workloads},
    model::{SECOND, Workload, text::printable},
};

const MAX_NAMESPACES: usize = 4096;
/// How many of a namespace's processes are asked for their workload.
const WITNESSES: usize = 4;
const RESCAN: u64 = 60 * SECOND;
/// A pod's name and its containers can be found a little later than its namespace.
const RESCAN_WHILE_NAMELESS: u64 = 5 * SECOND;
/// The hexadecimal digits of its ID that stand for a container whose name is unknown.
const SHORT_ID: usize = 12;

/// Says whose a process or a socket is.
pub trait Owners: Send + Sync {
    fn of_process(&self, pid: u32) -> Arc<Workload>;
    /// `cgroup` is of the unified hierarchy, the only one that a socket knows.
    fn of_socket(&self, cgroup: u64) -> Arc<Workload>;
}

impl Owners for Workloads {
    fn of_process(&self, pid: u32) -> Arc<Workload> {
        Workloads::of_process(self, pid)
    }

    fn of_socket(&self, cgroup: u64) -> Arc<Workload> {
        if self.controller().is_none() { self.of_cgroup(cgroup) } else { Arc::default() }
    }
}

/// What the kernel noted of a dropped packet's victim. What it could not tell is 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct VictimIds {
    pub netns_inode: u64,
    /// Unlike the inode, it is never used again.
    pub netns_cookie: u32,
    pub netns_has_ended: bool,
    pub socket_cgroup: u64,
}

/// The namespaces other than the host's, by inode, as they were found at one time.
#[derive(Clone, Default)]
pub struct Scan {
    time: u64,
    pub found: BTreeMap<u64, Namespace>,
    /// When each of those that lack a pod or a container was first found.
    nameless: BTreeMap<u64, u64>,
}

/// Finds the namespaces.
pub struct Namespaces {
    host: Host,
    owners: Arc<dyn Owners>,
    /// The host's.
    pub node: Namespace,
    latest: Mutex<Arc<Scan>>,
    /// The cookies of those that dropped packets and could not be found.
    unfindable: Mutex<HashSet<u32>>,
}

impl Namespaces {
    /// Knows only the node's so far.
    pub fn new(host: Host, owners: Arc<dyn Owners>, node: Namespace) -> Self {
        Self { host, owners, node, latest: Mutex::default(), unfindable: Mutex::default() }
    }

    /// The latest scan, or a new one if that is due.
    pub fn current(&self) -> Arc<Scan> {
        let (scan, now) = (self.latest(), self.host.clock.now());
        let is_awaited = scan.nameless.values().any(|found| now - found < RESCAN);
        let interval = if is_awaited { RESCAN_WHILE_NAMELESS } else { RESCAN };
        self.scanned_since(now.saturating_sub(interval))
    }

    /// A scan that began at `time` or later.
    pub fn scanned_since(&self, time: u64) -> Arc<Scan> {
        let last = self.latest();
        if last.time >= time.max(1) {
            return last;
        }
        let scan = Arc::new(self.scan(&last));
        let mut latest = self.latest.lock();
        if latest.time <= scan.time {
            *latest = scan.clone();
        }
        scan
    }

    /// Where a packet was dropped, and whose it was: the socket's workload, else the namespace's. A scan
    /// that began after `dropped_by` is not repeated, however many namespaces it failed to find.
    pub fn victim(&self, ids: VictimIds, dropped_by: u64) -> Victim {
        let of_socket = match ids.socket_cgroup {
            0 => Arc::default(),
            cgroup => self.owners.of_socket(cgroup),
        };
        let inode = ids.netns_inode;
        let namespace = match inode {
            0 => return Victim { workload: of_socket, ..Victim::default() },
            _ if inode == self.node.inode => Some(self.node.victim()),
            _ if ids.netns_has_ended => None,
            _ => self.find(ids, dropped_by).map(|namespace| namespace.victim()),
        };
        match namespace {
            Some(namespace) => namespace.owned_by(of_socket),
            None => {
                Victim { inode, location: DropLocation::in_netns(inode.to_string()), workload: of_socket }
            }
        }
    }

    fn latest(&self) -> Arc<Scan> {
        self.latest.lock().clone()
    }

    fn find(&self, ids: VictimIds, dropped_by: u64) -> Option<Namespace> {
        let mut scan = self.latest();
        let is_unfindable = self.unfindable.lock().contains(&ids.netns_cookie);
        if !is_unfindable && !scan.found.get(&ids.netns_inode).is_some_and(Namespace::is_reachable) {
            scan = self.scanned_since(dropped_by);
        }
        let found = scan.found.get(&ids.netns_inode).cloned();
        if found.is_none() {
            let mut unfindable = self.unfindable.lock();
            if unfindable.len() >= MAX_NAMESPACES {
                unfindable.clear();
            }
            unfindable.insert(ids.netns_cookie);
        }
        found
    }

    fn scan(&self, last: &Scan) -> Scan {
        // Without a descriptor to spare, all would seem to have ended, and later to be new.
        if fs::read_dir(self.host.proc("")).is_err() {
            return last.clone();
        }
        let time = self.host.clock.now();
        let mut found = self.inhabited(last);
        self.add_mounted(&mut found);
        let first_found = |new: &Namespace| {
            let is_known = last.found.get(&new.inode).is_some_and(|known| known.name == new.name);
            last.nameless.get(&new.inode).copied().filter(|_| is_known).unwrap_or(time)
        };
        let nameless = found.values().filter(|namespace| !is_named(&namespace.workload));
        let nameless = nameless.map(|namespace| (namespace.inode, first_found(namespace))).collect();
        Scan { time, found, nameless }
    }

    fn inhabited(&self, last: &Scan) -> BTreeMap<u64, Namespace> {
        let mut pids: Vec<u32> = self.host.pids().collect();
        pids.sort_unstable();
        let mut found: BTreeMap<u64, (Namespace, usize)> = BTreeMap::new();
        for pid in pids {
            // A process may have ended, or be closed to us.
            let Ok(mut own) = Namespace::of_process(&self.host.proc(pid)) else { continue };
            if own.inode == self.node.inode || found.len() >= MAX_NAMESPACES {
                continue;
            }
            let known = last.found.get(&own.inode).filter(|known| known.handle == own.handle);
            if let Some(known) = known.filter(|known| is_named(&known.workload)) {
                own.workload = known.workload.clone();
            }
            let (namespace, asked) = found.entry(own.inode).or_insert((own, 0));
            if !is_named(&namespace.workload) && *asked < WITNESSES {
                *asked += 1;
                // A pod's first process is its sandbox, so of two that are named alike the later wins.
                let workload = self.owners.of_process(pid);
                if detail(&workload) >= detail(&namespace.workload)
                    && may_replace(&namespace.workload, &workload)
                {
                    namespace.workload = workload;
                }
            }
        }
        found.into_iter().map(|(inode, (namespace, _))| (inode, namespace)).collect()
    }

    /// Adds the names that `ip netns` and the container runtimes give, in our `/run` and in the node's.
    fn add_mounted(&self, found: &mut BTreeMap<u64, Namespace>) {
        let Ok(nsfs) = fs::metadata(&self.node.handle).map(|metadata| metadata.dev()) else { return };
        let folders = [self.host.path("run/netns"), self.host.proc("1/root/run/netns")];
        for entry in folders.into_iter().flat_map(fs::read_dir).flatten().flatten().take(2 * MAX_NAMESPACES) {
            let Ok(metadata) = fs::metadata(entry.path()) else { continue };
            let inode = metadata.ino();
            if metadata.dev() == nsfs && inode != self.node.inode {
                let namespace = found.entry(inode).or_insert_with(|| Namespace::mounted(inode, entry.path()));
                let name = printable(entry.file_name().as_encoded_bytes());
                if name != HOST {
                    namespace.name = name;
                }
            }
        }
    }
}

/// Whether there is nothing more to learn: it is a container of a pod, known by more than its ID.
fn is_named(workload: &Workload) -> bool {
    let Workload { pod, container, .. } = workload;
    let is_id = container.len() == SHORT_ID && container.bytes().all(|byte| byte.is_ascii_hexdigit());
    !pod.is_empty() && !container.is_empty() && !is_id
}

fn detail(workload: &Workload) -> [bool; 3] {
    [!workload.pod.is_empty(), !workload.container.is_empty(), workload.service_name().is_some()]
}
