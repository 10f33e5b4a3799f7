//! The sinks. Each is a task with a connection of its own, so none waits for another.

mod backend;
mod instruments;
mod metrics;
mod profiles;
mod settings;
mod sink;
mod wire;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use opentelemetry::KeyValue;
use opentelemetry_sdk::{Resource, resource::EnvResourceDetector};
use tokio::{sync::watch, task::JoinSet, time};

use self::{
    backend::Backend,
    metrics::MetricPusher,
    profiles::{Encoder, ProfilePusher},
    sink::{Sink, Stop},
};
use super::{Node, process};
use crate::{
    config::Config,
    export::{otlp, pyroscope},
    model::{Labels, Metrics},
    record::Cursor,
};

/// The collectors and the sinks together: all that `/metrics` and `/status` show.
#[derive(Clone)]
pub struct Report {
    node: Arc<dyn Node>,
    pub name: String,
    sinks: Vec<Arc<Sink>>,
}

impl Report {
    /// All metrics. It may block for some milliseconds.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = self.node.metrics();
        process::metrics(&mut metrics);
        let help = "Always 1; nodename is the node label of this exporter's profiles.";
        metrics.gauge("pilotlight_node_info", help, Labels::from([("nodename", &self.name)]), 1.0);
        self.sinks.iter().for_each(|sink| sink.metrics(&mut metrics));
        metrics
    }

    pub fn status(&self) -> serde_json::Value {
        let mut status = self.node.status();
        status.insert("sinks".into(), self.sinks.iter().map(|sink| sink.status()).collect());
        status.into()
    }
}

/// The running sinks.
pub struct Sinks {
    pub report: Report,
    tasks: JoinSet<()>,
    stop: watch::Sender<bool>,
}

impl Sinks {
    /// Starts those that the config and the environment ask for.
    pub fn start(node: &Arc<dyn Node>, name: String, config: &Config) -> Result<Self> {
        let report = Report { node: node.clone(), name: name.clone(), sinks: Vec::new() };
        let mut sinks = Self { report, tasks: JoinSet::new(), stop: watch::Sender::new(false) };
        let (section, environment) = (config.export.otlp.as_ref(), |name: &str| std::env::var(name).ok());
        let (labels, window) = (config.labels.iter().collect::<Labels>(), config.window.0);
        if let Some(section) = &config.export.pyroscope {
            sinks.push_profiles(
                "pyroscope",
                settings::pyroscope(section)?,
                pyroscope::encode,
                labels.clone(),
                window,
            )?;
        }
        let attributes = resource_attributes(&labels);
        if let Some(backend) = settings::otlp(section, &settings::PROFILES, &environment)? {
            sinks.push_profiles(
                "otlp_profiles",
                backend,
                otlp::profiles::encode,
                attributes.clone(),
                window,
            )?;
        }
        // Last, so that it reports on every sink.
        if let Some(backend) = settings::otlp(section, &settings::METRICS, &environment)? {
            let interval = settings::metrics_interval(section, &environment)?;
            let resource = own_resource(&name, &attributes, environment("OTEL_SERVICE_NAME"));
            let sink = sinks.add("otlp_metrics", backend, None)?;
            let report = sinks.report.clone();
            let max_series = (config.limits.series.0 + config.drops.max_series.0) as usize;
            let pusher = MetricPusher::new(sink, resource, max_series, Arc::new(move || report.metrics()))?;
            sinks.tasks.spawn(pusher.run(interval, Stop(sinks.stop.subscribe())));
        }
        Ok(sinks)
    }

    fn add(&mut self, name: &'static str, backend: Backend, cursor: Option<Cursor>) -> Result<Arc<Sink>> {
        backend.check().with_context(|| format!("sink {name}"))?;
        tracing::info!("sink {name}: pushing to {}", backend.address());
        let sink = Arc::new(Sink::new(name, backend, cursor));
        self.report.sinks.push(sink.clone());
        Ok(sink)
    }

    fn push_profiles(
        &mut self,
        name: &'static str,
        backend: Backend,
        encode: Encoder,
        common: Labels,
        window: Duration,
    ) -> Result<()> {
        let sink = self.add(name, backend, Some(self.report.node.history().cursor()))?;
        let stop = Stop(self.stop.subscribe());
        self.tasks.spawn(ProfilePusher { sink, encode, common: Arc::new(common), window, stop }.run());
        Ok(())
    }

    /// Delivers what is left, for no longer than `deadline`, and logs what could not be.
    pub async fn flush(self, deadline: Duration) {
        self.stop.send_replace(true);
        let _ = time::timeout(deadline, self.tasks.join_all()).await;
        for sink in &self.report.sinks {
            if let Some(behind @ 1..) = sink.cursor.as_ref().map(Cursor::behind) {
                tracing::warn!("sink {}: stopping with {behind} windows undelivered", sink.name);
            }
        }
    }
}

/// `OTEL_RESOURCE_ATTRIBUTES`, and over them the config's labels.
fn resource_attributes(labels: &Labels) -> Labels {
    let detected = Resource::builder_empty().with_detector(Box::new(EnvResourceDetector::new())).build();
    let mut attributes: Labels =
        detected.iter().map(|(key, value)| (key.as_str(), value.to_string())).collect();
    attributes.extend(labels.iter());
    attributes
}

/// pilotlight itself, as the source of metrics. Prometheus makes `job` of the service's name, and
/// `instance` of its instance ID.
fn own_resource(node: &str, attributes: &Labels, service: Option<String>) -> Resource {
    let mut all = Labels::from([
        ("service.name", "pilotlight"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", node),
        ("host.name", node),
    ]);
    all.extend(attributes.iter());
    all.extend(service.filter(|name| !name.is_empty()).map(|name| ("service.name", name)));
    let pairs = all.iter().map(|(key, value)| KeyValue::new(key.to_owned(), value.to_owned()));
    Resource::builder_empty().with_attributes(pairs).build()
}
