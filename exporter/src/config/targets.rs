//! The `targets` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::value::Count;

/// Which tasks are watched. The values of one key are alternatives; different keys must all hold.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Targets {
    /// Processes, with their descendants.
    pub pids: Vec<Count<1, 4_194_304>>,
    /// Names of processes or threads.
    pub comms: Vec<String>,
    /// Paths of cgroups, with their descendants.
    pub cgroups: Vec<String>,
    /// Kubernetes namespaces.
    pub namespaces: Vec<String>,
    /// Names of pods.
    pub pods: Vec<String>,
    /// Names of containers.
    pub containers: Vec<String>,
    /// The container runtimes to search: `containerd`, `cri-o`, `docker`, `podman`. By default, all.
    pub runtimes: Vec<String>,
}

impl Targets {
    /// Whether pods or containers are selected.
    pub fn names_places(&self) -> bool {
        !(self.namespaces.is_empty() && self.pods.is_empty() && self.containers.is_empty())
    }

    /// Whether the whole machine is the target.
    pub fn is_empty(&self) -> bool {
        self.pids.is_empty() && self.comms.is_empty() && self.cgroups.is_empty() && !self.names_places()
    }
}
