//! The collectors and the sinks together: all that `/metrics` and `/status` show.

use std::{sync::Arc, time::SystemTime};

use parking_lot::Mutex;

use super::{Node, process, push::Sink};
use crate::model::{Labels, Metrics, time::unix_seconds};

pub struct Report {
    node: Arc<dyn Node>,
    /// The value of the `node` label.
    node_name: Mutex<String>,
    sinks: Mutex<Vec<Arc<Sink>>>,
}

impl Report {
    pub fn new(node: Arc<dyn Node>) -> Self {
        Self { node, node_name: Mutex::default(), sinks: Mutex::default() }
    }

    /// Follows a reload.
    pub fn update(&self, node_name: String, sinks: Vec<Arc<Sink>>) {
        *self.node_name.lock() = node_name;
        *self.sinks.lock() = sinks;
    }

    pub fn node_name(&self) -> String {
        self.node_name.lock().clone()
    }

    /// All metrics. It may block for some milliseconds.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = self.node.metrics();
        process::metrics(&mut metrics);
        let help = "Always 1; nodename is the node label of this exporter's profiles.";
        metrics.gauge("pilotlight_node_info", help, Labels::from([("nodename", self.node_name())]), 1.0);
        self.sinks.lock().iter().for_each(|sink| sink.metrics(&mut metrics));
        metrics
    }

    pub fn status(&self) -> serde_json::Value {
        let mut status = self.node.status();
        status.insert("sinks".into(), self.sinks.lock().iter().map(|sink| sink.status()).collect());
        status.insert("now".into(), unix_seconds(SystemTime::now()).into());
        status.into()
    }
}
