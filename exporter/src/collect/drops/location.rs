//! Where a packet was dropped or received.

use std::sync::Arc;

use crate::model::{Labels, Workload};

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

/// Whose a packet was.
#[derive(Clone, Debug, Default)]
pub struct Victim {
    /// Of the network namespace; 0 if that is not known. The kernel gives it to another once this one has ended.
    pub inode: u64,
    pub location: DropLocation,
    pub workload: Arc<Workload>,
}

impl Victim {
    pub fn at(&self, interface: &str) -> Self {
        Self { location: self.location.at(interface), ..self.clone() }
    }

    /// The same, at a socket that `owner` holds.
    pub fn owned_by(mut self, owner: Arc<Workload>) -> Self {
        if self.location.is_on_host() && *owner != Workload::default() {
            (self.location.namespace, self.location.pod) = (owner.namespace.clone(), owner.pod.clone());
            self.workload = owner;
        // The kernel, a mesh's agent or a CNI plugin may have sockets in a pod's namespace.
        } else if owner.service_name().is_some() && may_replace(&self.workload, &owner) {
            self.workload = owner;
        }
        self
    }
}

/// A pod's namespace stays that pod's, whoever else enters it.
pub fn may_replace(known: &Workload, other: &Workload) -> bool {
    known.pod.is_empty() || (&known.namespace, &known.pod) == (&other.namespace, &other.pod)
}
