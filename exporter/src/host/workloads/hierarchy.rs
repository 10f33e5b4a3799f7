//! The cgroup filesystem: which layout the node has, and which cgroups exist.

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::Cgroup;
use super::node_files::NodeFiles;

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// Every runtime uses these; systemd gives each unit a cgroup of its own in the first two.
const V1_CONTROLLERS: [&str; 3] = ["pids", "memory", "cpu"];
const MAX_DEPTH: usize = 16;
/// The most cgroups that are known at once.
pub const MAX_CGROUPS: usize = 1 << 15;

/// The hierarchy in which containers are told apart. A cgroup's id is its directory's inode.
#[derive(Debug)]
pub struct Hierarchy {
    mount_point: PathBuf,
    /// On a hybrid node runtimes may ignore the unified hierarchy, so a v1 controller is used.
    controller: Option<&'static str>,
    /// A file that changes when a cgroup comes or goes.
    census: PathBuf,
}

impl Hierarchy {
    /// Prefers the node's own mount: in a private cgroup namespace ours shows only ourselves.
    pub fn discover(files: &NodeFiles) -> Self {
        let found = files.candidates(MOUNT_POINT).find_map(|mount_point| {
            let has = |name: &str| mount_point.join(name).exists();
            let controller = V1_CONTROLLERS.into_iter().find(|name| has(name));
            let controller = match has("cgroup.controllers") {
                true => None,
                false => Some(controller?),
            };
            Some((mount_point, controller))
        });
        let (mount_point, controller) = found.unwrap_or_else(|| {
            tracing::warn!("{MOUNT_POINT} is not mounted, so units, containers and pods go unnamed");
            (MOUNT_POINT.into(), None)
        });
        let census =
            controller.map_or_else(|| mount_point.join("cgroup.stat"), |_| files.host.proc("cgroups"));
        Self { mount_point, controller, census }
    }

    /// The v1 controller in use; `None` for cgroup v2.
    pub fn controller(&self) -> Option<&'static str> {
        self.controller
    }

    fn directory(&self, path: &str) -> PathBuf {
        let root = self.mount_point.join(self.controller.unwrap_or(""));
        root.join(path.trim_start_matches('/'))
    }

    /// A file of a cgroup. With cgroup v1 it lies under `v1_mount`, where the cgroup has the same path.
    pub fn file(&self, v1_mount: &str, path: &str, name: &str) -> PathBuf {
        let root = self.mount_point.join(self.controller.map_or("", |_| v1_mount));
        root.join(path.trim_start_matches('/')).join(name)
    }

    /// Every cgroup's id and path, parents first. The root's path is empty.
    pub fn walk(&self) -> Vec<(u64, String)> {
        let Ok(root) = fs::metadata(self.directory("")) else {
            return Vec::new();
        };
        let mut found = vec![(root.ino(), String::new())];
        let mut visited = 0;
        while let Some((_, parent)) = found.get(visited).cloned() {
            visited += 1;
            if parent.matches('/').count() < MAX_DEPTH {
                let children = subdirectories(&self.directory(&parent));
                let children = children.map(|(id, name)| (id, format!("{parent}/{name}")));
                found.extend(children.take(MAX_CGROUPS - found.len()));
            }
        }
        found
    }

    /// The kernel's count of cgroups, which is far cheaper to read than they are to walk.
    pub fn census(&self) -> Vec<u8> {
        fs::read(&self.census).unwrap_or_default()
    }

    /// The cgroups that a user's path names. A hybrid node may have one in either hierarchy.
    pub fn resolve(&self, path: &str) -> Vec<Cgroup> {
        let cgroup = |directory: PathBuf, v1| {
            let id = fs::metadata(directory).ok().filter(|file| file.is_dir())?.ino();
            Some(Cgroup { id, v1 })
        };
        let under_mount = Path::new(path).strip_prefix(MOUNT_POINT).ok();
        let relative = under_mount.and_then(Path::to_str);
        let Some(controller) = self.controller else {
            return Vec::from_iter(cgroup(self.directory(relative.unwrap_or(path)), false));
        };
        let (named, path) = match relative {
            Some(relative) => relative.split_once('/').unwrap_or((relative, "")),
            None => ("", path.trim_start_matches('/')),
        };
        let v1 = cgroup(self.directory(path), true).filter(|_| named != "unified");
        let unified = self.mount_point.join("unified").join(path);
        let unified = cgroup(unified, false).filter(|_| named != controller);
        v1.into_iter().chain(unified).collect()
    }

    /// This hierarchy's path in the text of a `/proc/PID/cgroup`.
    pub fn path_in<'a>(&self, memberships: &'a str) -> Option<&'a str> {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let mut controllers = controllers.split(',');
            let ours = controllers.any(|name| name == self.controller.unwrap_or(""));
            ours.then_some(path)
        })
    }

    /// Whether the process is directly in the cgroup.
    pub fn holds(&self, path: &str, pid: u32) -> bool {
        let members = fs::read_to_string(self.directory(path).join("cgroup.procs"));
        members.is_ok_and(|members| members.lines().any(|member| member.parse() == Ok(pid)))
    }
}

fn subdirectories(directory: &Path) -> impl Iterator<Item = (u64, String)> + use<> {
    // Most cgroups are leaves with some 70 files, and the link count tells without listing them.
    let is_leaf = fs::metadata(directory).is_ok_and(|directory| directory.nlink() == 2);
    let entries = (!is_leaf).then(|| fs::read_dir(directory).ok()).flatten();
    entries
        .into_iter()
        .flat_map(|entries| entries.map_while(Result::ok))
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| (entry.ino(), entry.file_name().to_string_lossy().into()))
}
