//! Where a packet was dropped or received.

use crate::model::Labels;

/// The `netns` label of the node's own namespace.
pub const HOST: &str = "host";

/// A network namespace, an interface in it, and the pod that owns it. What is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DropLocation {
    pub netns: String,
    pub interface: String,
    pub namespace: String,
    pub pod: String,
}

impl DropLocation {
    /// A network namespace of no known pod.
    pub fn in_netns(netns: impl Into<String>) -> Self {
        Self { netns: netns.into(), ..Self::default() }
    }

    /// The same namespace and pod, at an interface.
    pub fn at(&self, interface: &str) -> Self {
        Self { interface: interface.to_owned(), ..self.clone() }
    }

    pub fn is_on_host(&self) -> bool {
        self.netns == HOST
    }

    /// The location of the interface itself. The host's belong to no pod, though a socket there may.
    pub fn of_interface(&self) -> Self {
        if self.is_on_host() { Self::in_netns(HOST).at(&self.interface) } else { self.clone() }
    }

    /// `labels` with those of the location.
    pub fn label(&self, labels: Labels) -> Labels {
        let labels = labels.with("netns", &self.netns).with("interface", &self.interface);
        labels.with("namespace", &self.namespace).with("pod", &self.pod)
    }
}
