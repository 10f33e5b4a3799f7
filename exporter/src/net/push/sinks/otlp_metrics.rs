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
    // An endpoint that was given for profiles may be Pyroscope, which takes no metrics.
    let profiles = otlp_settings::backend(section, &otlp_settings::PROFILES, environment)?;
    let is_optional = !otlp_settings::is_named(section, &otlp_settings::METRICS, environment)
        && profiles.is_some_and(|profiles| profiles.url.authority() == backend.url.authority());
    let interval = otlp_settings::metrics_interval(section, environment)?;
    Ok(Some(Settings { backend, labels, interval, is_optional }))
}
