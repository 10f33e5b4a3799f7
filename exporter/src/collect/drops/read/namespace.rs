//! A way into one network namespace. Nothing here keeps it alive.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use super::netlink::Netlink;
use crate::{
    collect::drops::location::{DropLocation, HOST, Victim},
    host::Host,
    model::Workload,
};

/// Room for any of the counters' files, so that each takes one `read`.
const USUAL_FILE_BYTES: usize = 8 << 10;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A namespace, for as long as it lasts.
#[derive(Clone, Debug)]
pub struct Namespace {
    pub inode: u64,
    /// The `netns` label.
    pub name: String,
    /// That of a process in it.
    pub workload: Arc<Workload>,
    /// `/proc/PID/ns/net`, or a file that the namespace is mounted on.
    pub handle: PathBuf,
    /// `/proc/PID/net`, if a process lives in it.
    files: Option<PathBuf>,
    /// Whether pilotlight does.
    is_own: bool,
}

/// A namespace's `/proc/net`.
pub struct NetFiles<'a>(&'a Path);

impl NetFiles<'_> {
    /// A file's text.
    pub fn read(&self, name: &str) -> Result<String> {
        read_text(&self.0.join(name))
    }

    /// The text of a file that not every kernel has, as for IPv6; empty if this one does not.
    pub fn read_optional(&self, name: &str) -> Result<String> {
        match self.read(name) {
            Err(error) if is_kind(&error, io::ErrorKind::NotFound) => Ok(String::new()),
            text => text,
        }
    }
}

/// The text of a file in `/proc`, where asking for the size first is of no use.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::with_capacity(USUAL_FILE_BYTES);
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.with_context(|| path.display().to_string())?;
    Ok(String::from_utf8(bytes).unwrap_or_else(|text| String::from_utf8_lossy(text.as_bytes()).into_owned()))
}

/// Whether a system call failed so.
pub fn is_kind(error: &anyhow::Error, kind: io::ErrorKind) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == kind)
}

impl Namespace {
    /// One that is mounted on `handle`.
    pub fn mounted(inode: u64, handle: PathBuf) -> Self {
        Self { inode, name: inode.to_string(), workload: Arc::default(), handle, files: None, is_own: false }
    }

    /// That of a process, given by its folder in `/proc`.
    pub fn of_process(process: &Path) -> io::Result<Self> {
        let handle = process.join("ns/net");
        Ok(Self { files: Some(process.join("net")), ..Self::mounted(fs::metadata(&handle)?.ino(), handle) })
    }

    /// Our own, taken for the node's.
    pub fn own(host: &Host) -> Result<Self> {
        let own = Self::of_process(&host.proc("self")).context("cannot find our own network namespace")?;
        Ok(Self { name: HOST.to_owned(), is_own: true, ..own })
    }

    /// The node's, with a route socket in it: that of process 1 if it can be entered, else our own.
    pub fn of_node(host: &Host) -> Result<(Self, Netlink)> {
        let own = Self::own(host)?;
        if let Ok(first) = Self::of_process(&host.proc(1))
            && first.inode != own.inode
        {
            match first.inside(Netlink::route) {
                Ok(socket) => return Ok((Self { name: own.name, ..first }, socket)),
                Err(error) => tracing::info!(
                    "drops: cannot enter the network namespace of process 1, so `{HOST}` is our own: {error}"
                ),
            }
        }
        Ok((own, Netlink::route().context("cannot open a netlink socket for link statistics")?))
    }

    /// The namespace as the victim of drops that name no interface or socket.
    pub fn victim(&self) -> Victim {
        let Workload { namespace, pod, .. } = &*self.workload;
        let location = DropLocation {
            namespace: namespace.clone(),
            pod: pod.clone(),
            ..DropLocation::in_netns(&self.name)
        };
        Victim { inode: self.inode, location, workload: self.workload.clone() }
    }

    /// Whether a process lives in it.
    pub fn is_inhabited(&self) -> bool {
        self.files.is_some()
    }

    /// False once its process has ended or moved on, or its name has been removed.
    pub fn is_reachable(&self) -> bool {
        fs::metadata(&self.handle).is_ok_and(|metadata| metadata.ino() == self.inode)
    }

    /// Runs `job` on its `/proc/net`. The files were its own if it [`Self::is_reachable`] afterwards.
    pub fn visit<T: Send>(&self, host: &Host, job: impl FnOnce(NetFiles) -> T + Send) -> Result<T> {
        match &self.files {
            Some(folder) => Ok(job(NetFiles(folder))),
            None => {
                let folder = host.proc("thread-self/net");
                self.enter(|| job(NetFiles(&folder))).with_context(|| self.handle.display().to_string())
            }
        }
    }

    /// Opens a socket in it.
    pub fn inside(&self, open: fn() -> io::Result<Netlink>) -> io::Result<Netlink> {
        if self.is_own { open() } else { self.enter(open)? }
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
}
