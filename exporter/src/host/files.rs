//! The files that processes have mapped: found through the process, known by their content, and
//! held open only for moments, so that no container's filesystem stays busy.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use pilotlight_bpf::process_log::Region;
use rustc_hash::FxHashMap;

use super::{Host, copied_code::is_memory, processes::parse_executable};
use crate::{
    binary::{Elf, FileId, Layout, Pages, Source},
    files::{Located, Root, attempt, set_back},
    model::{Module, ModuleKind, text::printable},
};

/// Past this many open files, all are closed before their time.
const MAX_OPEN: usize = 48;
const MAX_CGROUP_ROOTS: usize = 1024;
const VDSO: &[u8] = b"[vdso]";

/// The process through which a file is looked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner {
    /// A thread, since the main one may have ended.
    pub tid: u32,
    pub pid: u32,
    pub parent: u32,
    pub cgroup: u64,
}

/// What a mapping turned out to hold.
#[derive(Clone, Debug)]
pub enum MappedFile {
    File {
        binary: Arc<Binary>,
        route: Arc<Route>,
        /// In the file, of the mapping's start.
        offset: u64,
    },
    /// A file that cannot be opened or is no ELF file.
    Unreadable(Arc<Module>),
    /// Generated code.
    Anonymous,
}

/// How one mapping's file was found, to find it again.
#[derive(Debug)]
pub struct Route {
    region: Region,
    id: FileId,
    /// A process in the same cgroup, which may outlive this one and has the same root.
    neighbour: u32,
}

/// One binary, whichever paths and containers it is seen in.
#[derive(Debug)]
pub struct Binary {
    /// Never used again.
    pub serial: u64,
    pub module: Arc<Module>,
    pub layout: Arc<Layout>,
    pub size: u64,
    host: Host,
    last_pid: AtomicU32,
    access: Mutex<Access>,
    open_files: Arc<Mutex<Vec<Weak<Binary>>>>,
}

#[derive(Debug)]
struct Access {
    source: Option<Source>,
    /// Whether it failed to answer since the files were last closed.
    is_stalled: bool,
    route: Arc<Route>,
    owner: Owner,
}

impl Binary {
    /// Notes that a process has this file mapped, and so leads to it.
    pub fn seen_in(&self, owner: Owner, route: &Arc<Route>) {
        if self.last_pid.load(Relaxed) != owner.pid {
            self.last_pid.store(owner.pid, Relaxed);
            let mut access = self.access.lock();
            (access.route, access.owner) = (route.clone(), owner);
        }
    }

    /// Opens the file, unless it is gone or has changed.
    pub fn open(self: &Arc<Self>) -> Option<Elf> {
        let access = self.access.lock();
        let (source, route, owner) = (access.source.clone(), access.route.clone(), access.owner);
        if access.is_stalled {
            set_back();
            return None;
        }
        drop(access);
        let source = source.or_else(|| {
            let (source, is_stalled) = attempt(|| {
                let mut found = candidates(&self.host, &route.region, owner, route.neighbour);
                Some(Source::file(found.find(|(_, id)| *id == route.id)?.0.open().ok()?))
            });
            if source.is_some() || is_stalled {
                self.hold(source.clone());
            }
            source
        })?;
        Some(Elf::new(source, self.layout.clone()))
    }

    /// Makes small reads, and opens the file only if their pages are not kept. `None` if it is out of reach then.
    pub fn paged<T>(self: &Arc<Self>, pages: &Pages, mut read: impl FnMut(&Elf) -> T) -> Option<T> {
        let through = |file| Elf::new(pages.source(self.serial, self.size, file), self.layout.clone());
        let closed = through(None);
        let result = read(&closed);
        Some(if closed.source.has_missed() { read(&through(Some(self.open()?.source))) } else { result })
    }

    /// The file's path, and the roots in which its debug file may lie.
    pub fn whereabouts(&self) -> (PathBuf, Vec<Root>) {
        let access = self.access.lock();
        (
            path_of(&access.route.region).to_owned(),
            roots(&self.host, access.owner, access.route.neighbour).collect(),
        )
    }

    /// Keeps the file open, or for `None` leaves it alone, until all are closed.
    fn hold(self: &Arc<Self>, source: Option<Source>) {
        let mut open = self.open_files.lock();
        if open.len() >= MAX_OPEN {
            close_all(&mut open);
        }
        let mut access = self.access.lock();
        if access.source.is_none() && !access.is_stalled {
            open.push(Arc::downgrade(self));
        }
        (access.is_stalled, access.source) = (source.is_none(), source);
    }
}

fn close_all(open: &mut Vec<Weak<Binary>>) {
    for binary in open.drain(..).filter_map(|binary| binary.upgrade()) {
        let mut access = binary.access.lock();
        (access.source, access.is_stalled) = (None, false);
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    File(FileId),
    /// Every container of an image has the same files under another device number.
    Build(String, u64),
    /// For when the process and the path are both gone.
    Mapped((u32, u32), u64, Box<[u8]>),
}

/// The binaries that some mapping or cache still refers to.
pub struct Files {
    host: Host,
    known: FxHashMap<Key, Weak<Binary>>,
    vdso: Option<(Arc<Binary>, Arc<Route>)>,
    /// For each cgroup, the first process seen in it that still runs.
    neighbours: FxHashMap<u64, u32>,
    open_files: Arc<Mutex<Vec<Weak<Binary>>>>,
    next_serial: u64,
}

impl Files {
    /// Knows no file yet.
    pub fn new(host: Host) -> Self {
        let (known, neighbours) = (FxHashMap::default(), FxHashMap::default());
        Self { host, known, vdso: None, neighbours, open_files: Arc::default(), next_serial: 0 }
    }

    /// Finds what `region` of a process holds.
    pub fn identify(&mut self, region: &Region, owner: Owner) -> MappedFile {
        let path = path_of(region);
        let found = if &*region.path == VDSO {
            self.vdso(region)
        } else if region.inode == 0 {
            return MappedFile::Anonymous;
        } else {
            self.find(region, owner)
        };
        match found {
            Some((binary, route)) => MappedFile::File { binary, route, offset: region.offset },
            None if is_memory(region) => MappedFile::Anonymous,
            None => MappedFile::Unreadable(module(path, String::new())),
        }
    }

    /// Closes every file. One that is needed again is opened again, and checked for changes then.
    pub fn close(&mut self) {
        close_all(&mut self.open_files.lock());
    }

    /// Forgets the binaries that nothing refers to.
    pub fn sweep(&mut self) {
        self.known.retain(|_, binary| binary.strong_count() > 0);
        if self.neighbours.len() > MAX_CGROUP_ROOTS {
            self.neighbours.clear();
        }
    }

    fn find(&mut self, region: &Region, owner: Owner) -> Option<(Arc<Binary>, Arc<Route>)> {
        let neighbour = self.neighbour(owner);
        let mapped = Key::Mapped(region.device, region.inode, region.path.clone());
        let Some((located, id)) = candidates(&self.host, region, owner, neighbour).next() else {
            let binary = self.get(&mapped)?;
            let route = binary.access.lock().route.clone();
            return Some((binary, route));
        };
        let route = Arc::new(Route { region: region.clone(), id, neighbour });
        let binary = match self.get(&Key::File(id)) {
            Some(binary) => binary,
            None => {
                let elf = Elf::from_file(located.open().ok()?).ok()?;
                let build =
                    Some(Key::Build(elf.build_id.clone(), id.size)).filter(|_| !elf.build_id.is_empty());
                let binary = build
                    .as_ref()
                    .and_then(|build| self.get(build))
                    .unwrap_or_else(|| self.create(&elf, &route));
                binary.hold(Some(elf.source));
                self.known.extend(
                    build.into_iter().chain([Key::File(id)]).map(|key| (key, Arc::downgrade(&binary))),
                );
                binary
            }
        };
        self.known.insert(mapped, Arc::downgrade(&binary));
        binary.last_pid.store(0, Relaxed);
        binary.seen_in(owner, &route);
        Some((binary, route))
    }

    fn neighbour(&mut self, owner: Owner) -> u32 {
        let runs = |pid: u32| fs::read_link(self.host.proc(format_args!("{pid}/root"))).is_ok();
        match self.neighbours.get(&owner.cgroup) {
            Some(&pid) if pid == owner.pid || runs(pid) => pid,
            _ => *self.neighbours.entry(owner.cgroup).insert_entry(owner.pid).get(),
        }
    }

    fn get(&self, key: &Key) -> Option<Arc<Binary>> {
        self.known.get(key)?.upgrade()
    }

    fn create(&mut self, elf: &Elf, route: &Arc<Route>) -> Arc<Binary> {
        self.next_serial += 1;
        Arc::new(Binary {
            serial: self.next_serial,
            module: module(path_of(&route.region), elf.build_id.clone()),
            layout: elf.layout.clone(),
            size: elf.source.size(),
            host: self.host.clone(),
            last_pid: AtomicU32::new(0),
            access: Mutex::new(Access {
                source: None,
                is_stalled: false,
                route: route.clone(),
                owner: Owner::default(),
            }),
            open_files: self.open_files.clone(),
        })
    }

    /// Every 64-bit process has the same vDSO, so pilotlight's own serves.
    fn vdso(&mut self, region: &Region) -> Option<(Arc<Binary>, Arc<Route>)> {
        if self.vdso.is_none() {
            let maps = fs::read(self.host.proc("self/maps")).ok()?;
            let mut regions = maps.split(|&byte| byte == b'\n').filter_map(parse_executable);
            let Region { start, end, .. } = regions.find(|own| &*own.path == VDSO)?;
            let (memory, mut image) =
                (File::open(self.host.proc("self/mem")).ok()?, vec![0; (end - start) as usize]);
            memory.read_exact_at(&mut image, start).ok()?;
            let elf = Elf::from_source(Source::Memory(image.into())).ok()?;
            let route = Arc::new(Route { region: region.clone(), id: FileId::default(), neighbour: 0 });
            let binary = self.create(&elf, &route);
            binary.access.lock().source = Some(elf.source);
            self.vdso = Some((binary, route));
        }
        self.vdso.clone().filter(|_| region.start > u32::MAX.into())
    }
}

fn path_of(region: &Region) -> &Path {
    Path::new(OsStr::from_bytes(region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path)))
}

fn module(path: &Path, build_id: String) -> Arc<Module> {
    Arc::new(Module { path: printable(path.as_os_str().as_bytes()), build_id, kind: ModuleKind::Native })
}

/// The process's root; should it have ended, those that are likely the same; then the host's and ours.
fn roots(host: &Host, owner: Owner, neighbour: u32) -> impl Iterator<Item = Root> {
    let pids = [owner.tid, owner.pid, neighbour, owner.parent, 1];
    let distinct =
        (0..pids.len()).filter(move |&index| pids[index] != 0 && !pids[..index].contains(&pids[index]));
    distinct.map(move |index| host.root_of(pids[index])).chain([Root::own()])
}

/// The file that a running process has mapped at `region`.
pub fn locate_mapped(host: &Host, region: &Region, pid: u32) -> Option<Located> {
    candidates(host, region, Owner { tid: pid, pid, ..Owner::default() }, 0)
        .next()
        .map(|(located, _)| located)
}

/// Files that may be the one mapped, the surest first.
fn candidates(
    host: &Host,
    region: &Region,
    owner: Owner,
    neighbour: u32,
) -> impl Iterator<Item = (Located, FileId)> {
    let link = host.proc(format_args!("{}/map_files/{:x}-{:x}", owner.tid, region.start, region.end));
    let exact = Located::follow(&link).ok().map(|located| (located, true));
    let by_path = roots(host, owner, neighbour).filter_map(|root| root.locate(path_of(region)).ok());
    let program = [owner.pid]
        .into_iter()
        .filter_map(move |pid| Located::follow(&host.proc(format_args!("{pid}/exe"))).ok());
    exact.into_iter().chain(by_path.chain(program).map(|located| (located, false))).filter_map(
        |(located, is_exact)| {
            let id = FileId::from(&located.about);
            // An overlay shows another device than the mapping does, may add high bits to the inode
            // number, and after a copy-up shows another number altogether.
            let same_path = || located.path().as_os_str().as_bytes() == &*region.path;
            (id.inode as u32 == region.inode as u32 || (is_exact && same_path())).then_some((located, id))
        },
    )
}
