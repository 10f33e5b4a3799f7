//! The node's files, wherever pilotlight itself runs.

use std::fs;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::{files::Root, host::Host};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The root directories under which the node's files may lie, best first.
#[derive(Clone, Debug)]
pub struct NodeFiles {
    pub host: Host,
    roots: Vec<PathBuf>,
}

impl NodeFiles {
    /// The root of process 1 if its mounts are not ours and we may look, then our own, where a
    /// container may have the node's directories mounted.
    pub fn discover(host: &Host) -> Self {
        let mounts = |process| fs::read_link(host.proc(format_args!("{process}/ns/mnt"))).ok();
        let is_apart = mounts("1").is_some_and(|init| Some(init) != mounts("self"));
        let roots = is_apart.then(|| host.proc("1/root")).into_iter().chain([host.path("")]).collect();
        Self { host: host.clone(), roots }
    }

    /// Each place where an absolute path of the node may be.
    pub fn candidates(&self, path: &str) -> impl Iterator<Item = PathBuf> {
        let relative = path.trim_start_matches('/');
        self.roots.iter().map(move |root| root.join(relative))
    }

    /// The names in a directory; none if it cannot be read.
    pub fn list(&self, directory: &str) -> impl Iterator<Item = String> {
        self.roots.iter().flat_map(|root| Root::at(root).list(directory.as_ref()).unwrap_or_default())
    }

    /// Reads a regular file of bounded size.
    pub fn open(&self, path: &str) -> Option<BufReader<impl Read + use<>>> {
        let mut roots = self.roots.iter();
        let file = roots.find_map(|root| Root::at(root).open(Path::new(path)).ok())?;
        Some(BufReader::new(file.take(MAX_FILE_BYTES)))
    }

    /// Streams a JSON file into `T`. Runtimes keep a container's environment and command line
    /// beside its name; what `T` has no field for is skipped, never stored.
    pub fn json<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        serde_json::from_reader(self.open(path)?).ok()
    }
}
