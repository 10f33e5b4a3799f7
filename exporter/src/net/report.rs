//! The collectors and the sinks together: all that `/metrics` and `/status` show.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{Node, new_series::NewSeries, process, push::Sink};
use crate::model::{Labels, Metrics};

pub struct Report {
    node: Arc<dyn Node>,
    /// The value of the `node` label.
    node_name: Mutex<String>,
    sinks: Mutex<Vec<Arc<Sink>>>,
    new_series: Mutex<NewSeries>,
}

impl Report {
    pub fn new(node: Arc<dyn Node>) -> Self {
        Self { node, node_name: Mutex::default(), sinks: Mutex::default(), new_series: Mutex::default() }
    }

    /// Follows a reload.
    pub fn update(&self, node_name: String, sinks: Vec<Arc<Sink>>) {
        *self.node_name.lock() = node_name;
        *self.sinks.lock() = sinks;
    }

    pub fn node_name(&self) -> String {
        self.node_name.lock().clone()
    }

    /// All metrics, as a time series database should see them. It may block for some milliseconds.
    pub fn metrics(&self) -> Metrics {
        // Locked first, so that it sees the readings in the order in which they were taken.
        let mut new_series = self.new_series.lock();
        let mut metrics = self.node.metrics();
        new_series.hold_at_zero(&mut metrics, Instant::now());
        process::metrics(&mut metrics);
        let help = "Always 1; nodename is the node label of this exporter's profiles.";
        metrics.gauge("pilotlight_node_info", help, Labels::from([("nodename", self.node_name())]), 1.0);
        self.sinks.lock().iter().for_each(|sink| sink.metrics(&mut metrics));
        metrics
    }

    pub fn status(&self) -> serde_json::Value {
        let mut status = self.node.status();
        status.insert("sinks".into(), self.sinks.lock().iter().map(|sink| sink.status()).collect());
        status.into()
    }
}
