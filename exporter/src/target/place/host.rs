//! The node's files, wherever pilotlight itself runs.

use std::fs;
use std::io::{BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::target::Root;

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_DIRECTORY_ENTRIES: usize = 1 << 16;

/// The root directories under which the node's files may lie, best first.
#[derive(Clone, Debug)]
pub struct Host {
    roots: Vec<PathBuf>,
}

impl Host {
    /// The root of process 1 if that is another than ours and may be read, then our own, where a
    /// container has the node's directories mounted.
    pub fn discover() -> Self {
        let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        let (init, own) = ("/proc/1/root", "/");
        match identity(init) {
            Some(root) if Some(root) != identity(own) => Self::under([init, own]),
            _ => Self::under([own]),
        }
    }

    /// A node whose files lie under these directories.
    pub fn under(roots: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { roots: roots.into_iter().map(Into::into).collect() }
    }

    /// Each place where an absolute path of the node may be.
    pub fn candidates(&self, path: &str) -> impl Iterator<Item = PathBuf> {
        let relative = path.trim_start_matches('/');
        self.roots.iter().map(move |root| root.join(relative))
    }

    /// The names in a directory; none if it cannot be read.
    pub fn list(&self, directory: &str) -> impl Iterator<Item = String> {
        self.candidates(directory)
            .filter_map(|path| fs::read_dir(path).ok())
            .flat_map(|entries| entries.map_while(Result::ok))
            .take(MAX_DIRECTORY_ENTRIES)
            .filter_map(|entry| entry.file_name().into_string().ok())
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
