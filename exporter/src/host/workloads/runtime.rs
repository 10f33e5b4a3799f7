//! Names from the files that container runtimes keep. No runtime's socket is used: whoever can
//! ask it for a name can also have it start a privileged container.

use std::io::BufRead;

use serde::Deserialize;

use super::Workload;
use super::node_files::NodeFiles;

/// A container runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Containerd,
    CriO,
    Docker,
    Podman,
}

/// The state directories of containerd itself, of k3s and RKE2, of k0s, and of MicroK8s.
const CONTAINERD_STATE: [&str; 4] = [
    "/run/containerd",
    "/run/k3s/containerd",
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
];
const DOCKER_DATA: [&str; 2] = ["/var/lib/docker", "/var/snap/docker/common/var-lib-docker"];
const STORAGE_DRIVERS: [&str; 4] = ["overlay", "btrfs", "zfs", "vfs"];

impl Runtime {
    /// Docker and CRI-O come first: they keep their containers in containerd and in Podman's store.
    pub const ALL: [Self; 4] = [Self::Docker, Self::CriO, Self::Containerd, Self::Podman];

    /// The name by which users choose it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "cri-o",
            Self::Docker => "docker",
            Self::Podman => "podman",
        }
    }

    /// The container's workload, if it is this runtime's. `user` owns it if it is rootless.
    pub fn describe(self, host: &NodeFiles, id: &str, user: Option<u32>) -> Option<Workload> {
        let user_data = user.and_then(|user| user_data_directory(host, user));
        match self {
            Self::Containerd => containerd(host, id),
            Self::CriO => cri_o(host, id),
            Self::Docker => docker(host, id, user_data),
            Self::Podman => podman(host, id, user_data),
        }
    }
}

/// The few annotations or labels that hold names, in each runtime's spelling.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    #[serde(rename = "io.kubernetes.pod.namespace")]
    #[serde(alias = "io.kubernetes.cri.sandbox-namespace")]
    namespace: String,
    #[serde(rename = "io.kubernetes.pod.name")]
    #[serde(alias = "io.kubernetes.cri.sandbox-name")]
    pod: String,
    #[serde(rename = "io.kubernetes.container.name")]
    #[serde(alias = "io.kubernetes.cri.container-name", alias = "nerdctl/name")]
    container: String,
}

impl Names {
    fn workload(self) -> Option<Workload> {
        // CRI-O and cri-dockerd call the sandbox `POD`; containerd leaves it unnamed.
        let container = if self.container == "POD" { "" } else { &self.container };
        Some(Workload::in_pod(&self.namespace, &self.pod, container))
            .filter(|workload| *workload != Workload::default())
    }
}

fn oci_bundle(host: &NodeFiles, directory: &str) -> Option<Workload> {
    #[derive(Deserialize)]
    struct Spec {
        annotations: Names,
    }
    let spec: Spec = host.json(&format!("{directory}/config.json"))?;
    spec.annotations.workload()
}

fn containerd(host: &NodeFiles, id: &str) -> Option<Workload> {
    CONTAINERD_STATE.iter().find_map(|state| {
        let tasks = format!("{state}/io.containerd.runtime.v2.task");
        let mut namespaces = host.list(&tasks);
        namespaces.find_map(|namespace| oci_bundle(host, &format!("{tasks}/{namespace}/{id}")))
    })
}

fn cri_o(host: &NodeFiles, id: &str) -> Option<Workload> {
    STORAGE_DRIVERS.iter().find_map(|driver| {
        let bundle = format!("/run/containers/storage/{driver}-containers/{id}/userdata");
        oci_bundle(host, &bundle)
    })
}

fn docker(host: &NodeFiles, id: &str, user_data: Option<String>) -> Option<Workload> {
    #[derive(Deserialize)]
    struct Daemon {
        #[serde(rename = "data-root")]
        data_root: String,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Container {
        name: String,
        config: Config,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Config {
        labels: Option<Names>,
    }

    let configured = host.json::<Daemon>("/etc/docker/daemon.json");
    let container: Container = (configured.map(|daemon| daemon.data_root).into_iter())
        .chain(user_data.map(|data| format!("{data}/docker")))
        .chain(DOCKER_DATA.map(String::from))
        .find_map(|data| host.json(&format!("{data}/containers/{id}/config.v2.json")))?;
    let in_pod = container.config.labels.and_then(Names::workload);
    in_pod.or_else(|| Some(Workload::in_container(container.name.trim_start_matches('/'))))
}

fn podman(host: &NodeFiles, id: &str, user_data: Option<String>) -> Option<Workload> {
    #[derive(Deserialize)]
    struct Container {
        id: String,
        #[serde(default)]
        names: Vec<String>,
    }

    let data = user_data.into_iter().chain(["/var/lib".to_owned()]);
    let container = data
        .flat_map(|data| {
            STORAGE_DRIVERS.map(|driver| format!("{data}/containers/storage/{driver}-containers"))
        })
        // Containers started with --rm are in the second list.
        .flat_map(|store| ["containers", "volatile-containers"].map(|list| format!("{store}/{list}.json")))
        .filter_map(|list| host.json::<Vec<Container>>(&list))
        .flatten()
        .find(|container| container.id == id)?;
    Some(Workload::in_container(container.names.first()?))
}

fn user_data_directory(host: &NodeFiles, user: u32) -> Option<String> {
    let mut accounts = host.open("/etc/passwd")?.lines().map_while(Result::ok);
    accounts.find_map(|account| {
        let fields: Vec<_> = account.split(':').collect();
        let (uid, home) = (fields.get(2)?, fields.get(5)?);
        (uid.parse() == Ok(user)).then(|| format!("{home}/.local/share"))
    })
}
