use super::{Labels, text::printable};

/// The systemd unit, container or pod that a task or a socket belongs to. What does not apply is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Workload {
    pub unit: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

impl Workload {
    /// The longest name that Kubernetes allows. A rootless runtime's files are any user's to write.
    const MAX_NAME_CHARS: usize = 253;

    /// A pod, or one of its containers.
    pub fn in_pod(namespace: &str, pod: &str, container: &str) -> Self {
        let bounded = |name: &str| printable(name.as_bytes()).chars().take(Self::MAX_NAME_CHARS).collect();
        Self {
            unit: String::new(),
            namespace: bounded(namespace),
            pod: bounded(pod),
            container: bounded(container),
        }
    }

    /// A systemd unit, or nothing if the name is empty.
    pub fn in_unit(name: &str) -> Self {
        Self { unit: printable(name.as_bytes()), ..Self::default() }
    }

    /// A container outside Kubernetes.
    pub fn in_container(name: &str) -> Self {
        Self::in_pod("", "", name)
    }

    /// The name under which a profile back end lists it; `None` if it is no container or service.
    pub fn service_name(&self) -> Option<String> {
        match (self.namespace.as_str(), self.container.as_str()) {
            (_, "") => self.unit.strip_suffix(".service").map(str::to_owned),
            ("", container) => Some(container.to_owned()),
            (namespace, container) => Some(format!("{namespace}/{container}")),
        }
    }

    /// The labels of its stacks, in every kind of profile. `service_name` falls back to `otherwise`.
    pub fn labels(&self, otherwise: &str) -> Labels {
        Labels::from([
            ("service_name", self.service_name().as_deref().unwrap_or(otherwise)),
            ("unit", &self.unit),
            ("namespace", &self.namespace),
            ("pod", &self.pod),
            ("container", &self.container),
        ])
    }
}
