//! Names from the kubelet's log directories, which are the same under every runtime.
//! Kubernetes names contain no underscore, so the file names split without doubt.

use super::Workload;
use super::node_files::NodeFiles;

/// From `/var/log/containers/POD_NAMESPACE_CONTAINER-ID.log`, made just after the container starts.
pub fn container(host: &NodeFiles, id: &str) -> Option<Workload> {
    let suffix = format!("-{id}.log");
    host.list("/var/log/containers").find_map(|link| {
        let (pod, rest) = link.strip_suffix(&suffix)?.split_once('_')?;
        let (namespace, container) = rest.split_once('_')?;
        Some(Workload::in_pod(namespace, pod, container))
    })
}

/// From `/var/log/pods/NAMESPACE_POD_UID`, made before the pod's first container.
pub fn pod(host: &NodeFiles, uid: &str) -> Option<Workload> {
    let suffix = format!("_{uid}");
    host.list("/var/log/pods").find_map(|directory| {
        let (namespace, pod) = directory.strip_suffix(&suffix)?.split_once('_')?;
        Some(Workload::in_pod(namespace, pod, ""))
    })
}
