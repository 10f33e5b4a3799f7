//! The probes collector.

use std::sync::Arc;

use super::{Collector, Context, Finding};
use crate::{config::Config, model::Metrics};

/// The probes collector.
pub struct Probes;

impl Probes {
    /// A collector with nothing attached yet.
    pub fn new(_context: Arc<Context>) -> Self {
        Self
    }
}

impl Collector for Probes {
    fn apply(&self, _: &Config) {}
    fn metrics(&self, _: &mut Metrics) {}
    fn status(&self, _: &mut serde_json::Map<String, serde_json::Value>) {}
}

/// Says how the config would run on this kernel.
pub fn check(_context: &Arc<Context>, _config: &Config) -> Vec<Finding> {
    Vec::new()
}
