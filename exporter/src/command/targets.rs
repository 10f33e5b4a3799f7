//! The target flags.

use super::Usage;
use crate::config::{targets::Targets, value::Count};

/// The values of one flag are alternatives; different flags must all hold.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Targets (each repeats; different flags must all hold)")]
pub struct TargetArgs {
    /// A process, with its descendants
    #[arg(long, short = 'p', value_delimiter = ',')]
    pid: Vec<Count<1, 4_194_304>>,
    /// The name of a process or thread
    #[arg(long, value_name = "NAME")]
    comm: Vec<String>,
    /// A cgroup, with those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<String>,
    /// A Kubernetes namespace
    #[arg(long, short = 'n', value_name = "NAME")]
    namespace: Vec<String>,
    /// A pod; a final * matches any ending
    #[arg(long, value_name = "NAME")]
    podname: Vec<String>,
    /// A container, by its name or the start of its ID
    #[arg(long, value_name = "NAME")]
    containername: Vec<String>,
    /// The container runtimes to search: containerd, cri-o, docker, podman [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    runtimes: Vec<String>,
}

impl TargetArgs {
    /// Each flag that is given takes the place of its key in the config.
    pub fn apply(&self, targets: &mut Targets) -> Result<(), Usage> {
        if !self.pid.is_empty() {
            targets.pids = self.pid.clone();
        }
        for (_, flag, key) in self.names(targets).into_iter().filter(|(_, flag, _)| !flag.is_empty()) {
            key.clone_from(flag);
        }
        let valid = targets.validate();
        valid.map_err(|invalid| {
            let is_at = |(key, _): &(&str, &str)| invalid.key.starts_with(&format!("targets.{key}["));
            let flag = FLAGS.into_iter().find(is_at).map_or("", |(_, flag)| flag);
            Usage(format!("--{flag}: {}", invalid.problem))
        })
    }

    /// The first `--pid`.
    pub fn first_pid(&self) -> Option<u32> {
        self.pid.first().map(|pid| pid.0)
    }

    /// The flags as they were given.
    pub fn describe(&self) -> String {
        let mut unused = Targets::default();
        let names = self.names(&mut unused).into_iter();
        let names =
            names.flat_map(|(flag, values, _)| values.iter().map(move |value| format!("--{flag} {value}")));
        self.pid.iter().map(|pid| format!("--pid {}", pid.0)).chain(names).collect::<Vec<_>>().join(" ")
    }

    fn names<'a>(&self, to: &'a mut Targets) -> Vec<(&'static str, &Vec<String>, &'a mut Vec<String>)> {
        let flags =
            [&self.comm, &self.cgroup, &self.namespace, &self.podname, &self.containername, &self.runtimes];
        let keys = [
            &mut to.comms,
            &mut to.cgroups,
            &mut to.namespaces,
            &mut to.pods,
            &mut to.containers,
            &mut to.runtimes,
        ];
        FLAGS.into_iter().zip(flags).zip(keys).map(|(((_, name), flag), key)| (name, flag, key)).collect()
    }
}

/// Each key of `targets` that holds names, and its flag.
const FLAGS: [(&str, &str); 6] = [
    ("comms", "comm"),
    ("cgroups", "cgroup"),
    ("namespaces", "namespace"),
    ("pods", "podname"),
    ("containers", "containername"),
    ("runtimes", "runtimes"),
];
