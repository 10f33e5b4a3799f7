//! Metrics, over OTLP.

use anyhow::Result;

use super::{Content, Inputs, SinkKind};
use crate::{
    model::Labels,
    net::push::{otlp_settings, sink::Settings},
};

pub const SINK: SinkKind = SinkKind { name: "otlp_metrics", content: Content::Metrics, settings };

fn settings(&Inputs { config, node, environment }: &Inputs) -> Result<Option<Settings>> {
    let section = config.export.otlp.as_ref();
    let Some(backend) = otlp_settings::backend(section, &otlp_settings::METRICS, environment)? else {
        return Ok(None);
    };
    // The resource is pilotlight itself. Prometheus makes `job` of the service's name, and `instance`
    // of its instance ID.
    let mut labels = Labels::from([
        ("service.name", "pilotlight"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", node),
        ("host.name", node),
    ]);
    labels.extend(otlp_settings::resource_attributes(config).iter());
    let service = environment("OTEL_SERVICE_NAME").filter(|name| !name.is_empty());
    labels.extend(service.map(|name| ("service.name", name)));
    Ok(Some(Settings { backend, labels, interval: otlp_settings::metrics_interval(section, environment)? }))
}
