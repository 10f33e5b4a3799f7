//! From a cgroup's path to its workload, by asking the kubelet's files and then the runtimes'.

use super::node_files::NodeFiles;
use super::path::{CgroupPath, ContainerRef};
use super::runtime::Runtime;
use super::{Workload, kubelet};

/// How many digits of its ID stand for a container whose name is unknown, as in `docker ps`.
pub const SHORT_ID: usize = 12;

/// The result of one attempt to name a cgroup.
pub struct Naming {
    pub workload: Workload,
    /// Whether nothing is missing. If something is, its source may yet appear.
    pub is_final: bool,
}

/// Names cgroups from the node's files.
pub struct Resolver {
    host: NodeFiles,
    /// The runtimes that the user chose; `None` for all.
    only: Option<Vec<Runtime>>,
}

impl Resolver {
    /// `runtimes` narrows the search; empty means all.
    pub fn new(host: NodeFiles, runtimes: &[String]) -> Self {
        let is_chosen = |runtime: &Runtime| runtimes.iter().any(|name| name == runtime.name());
        let chosen = Runtime::ALL.into_iter().filter(is_chosen).collect();
        Self { host, only: (!runtimes.is_empty()).then_some(chosen) }
    }

    /// Names the cgroup as well as can be done now.
    pub fn name(&self, path: &str) -> Naming {
        let path = CgroupPath::parse(path);
        let mut inside_out = path.containers.iter().rev();
        let innermost = inside_out.next();
        let own = match (innermost, &path.pod_uid) {
            (Some(container), _) => self.container(container, &path),
            (None, Some(_)) => self.pod(&path),
            (None, None) => Some(Workload::in_unit(path.unit.unwrap_or_default())),
        };
        let is_final = own.is_some();
        let workload = own
            .or_else(|| inside_out.find_map(|outer| self.container(outer, &path)))
            .unwrap_or_else(|| Workload {
                container: innermost.map_or("", |it| &it.id[..SHORT_ID]).to_owned(),
                ..self.pod(&path).unwrap_or_default()
            });
        Naming { workload, is_final }
    }

    /// The kubelet's files do not tell one runtime from another.
    fn trusts_kubelet(&self, path: &CgroupPath) -> bool {
        self.only.is_none() && path.pod_uid.is_some()
    }

    fn pod(&self, path: &CgroupPath) -> Option<Workload> {
        let uid = path.pod_uid.as_ref().filter(|_| self.trusts_kubelet(path))?;
        kubelet::pod(&self.host, uid)
    }

    fn container(&self, container: &ContainerRef, path: &CgroupPath) -> Option<Workload> {
        let from_kubelet = self.trusts_kubelet(path).then(|| kubelet::container(&self.host, container.id));
        from_kubelet.flatten().or_else(|| {
            let runtimes = self.only.as_deref().unwrap_or(&Runtime::ALL).iter();
            runtimes
                .filter(|&&runtime| container.runtime.is_none_or(|known| known == runtime))
                .find_map(|runtime| runtime.describe(&self.host, container.id, path.user))
        })
    }
}
