//! The `targets` section.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Invalid, value::Count};
use crate::model::text::{did_you_mean, printable};

/// The kernel keeps this much of a process's name.
const COMM_BYTES: usize = 15;
const RUNTIMES: [&str; 4] = ["containerd", "cri-o", "docker", "podman"];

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
    /// The program of `-c`, if `pids` is that command, which has yet to run.
    #[serde(skip)]
    pub command: Option<PathBuf>,
}

impl Targets {
    /// Refuses values that could never match. Flags are checked with it too.
    pub fn validate(&self) -> Result<(), Invalid> {
        let lists = [
            ("comms", &self.comms),
            ("cgroups", &self.cgroups),
            ("namespaces", &self.namespaces),
            ("pods", &self.pods),
            ("containers", &self.containers),
            ("runtimes", &self.runtimes),
        ];
        for (key, values) in lists {
            for (index, value) in values.iter().enumerate() {
                if let Some(problem) = problem_with(key, value) {
                    return Err(Invalid::at(format!("targets.{key}[{index}]"), problem));
                }
            }
        }
        Ok(())
    }

    /// Whether pods or containers are selected.
    pub fn names_workloads(&self) -> bool {
        !(self.namespaces.is_empty() && self.pods.is_empty() && self.containers.is_empty())
    }

    /// Whether the whole machine is the target.
    pub fn is_empty(&self) -> bool {
        self.pids.is_empty() && self.comms.is_empty() && self.cgroups.is_empty() && !self.names_workloads()
    }
}

fn problem_with(key: &str, value: &str) -> Option<String> {
    match key {
        _ if value.trim().is_empty() => {
            Some("an empty name matches nothing; fill it in or remove it".to_owned())
        }
        "comms" if value.len() > COMM_BYTES => Some(format!(
            "the kernel keeps only {COMM_BYTES} bytes of a name; write {:?}",
            printable(&value.as_bytes()[..COMM_BYTES])
        )),
        "runtimes" if !RUNTIMES.contains(&value) => Some(format!(
            "unknown runtime; write one of {}{}",
            RUNTIMES.join(", "),
            did_you_mean(value, RUNTIMES)
        )),
        _ => None,
    }
}
