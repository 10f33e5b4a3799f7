//! OTLP's settings, from the config and the standard `OTEL_*` variables. The config wins.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use hyper::Uri;
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_COMPRESSION, OTEL_EXPORTER_OTLP_ENDPOINT, OTEL_EXPORTER_OTLP_HEADERS,
    OTEL_EXPORTER_OTLP_INSECURE, OTEL_EXPORTER_OTLP_PROTOCOL, OTEL_EXPORTER_OTLP_PROTOCOL_GRPC,
    OTEL_EXPORTER_OTLP_PROTOCOL_HTTP_PROTOBUF, OTEL_EXPORTER_OTLP_TIMEOUT,
};
use opentelemetry_sdk::{Resource, resource::EnvResourceDetector};
use percent_encoding::percent_decode_str;

use super::{
    backend::{Backend, DEFAULT_TIMEOUT, inline_header, joined},
    wire::Wire,
};
use crate::{
    config::{
        Config,
        export::{Access, Compression, Otlp, Protocol},
    },
    model::Labels,
};

const DEFAULT_METRICS_INTERVAL: Duration = Duration::from_secs(60);

/// Reads an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// One of the things that OTLP carries.
pub struct Signal {
    /// As in `OTEL_EXPORTER_OTLP_METRICS_ENDPOINT`.
    name: &'static str,
    http_path: &'static str,
    grpc_path: &'static str,
    enabled: fn(&Otlp) -> Option<bool>,
}

pub const PROFILES: Signal = Signal {
    name: "PROFILES",
    http_path: "/v1development/profiles",
    grpc_path: "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export",
    enabled: |section| section.profiles,
};

pub const METRICS: Signal = Signal {
    name: "METRICS",
    http_path: "/v1/metrics",
    grpc_path: "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    enabled: |section| section.metrics,
};

/// Where a signal goes; nowhere if it is turned off, or neither a section nor a variable asks for it.
pub fn backend(section: Option<&Otlp>, signal: &Signal, environment: Environment) -> Result<Option<Backend>> {
    let variables = Variables { signal, environment };
    let is_asked_for = section.is_some() || variables.get(OTEL_EXPORTER_OTLP_ENDPOINT).is_some();
    let section = section.cloned().unwrap_or_default();
    if !is_asked_for || !(signal.enabled)(&section).unwrap_or_else(|| !variables.is_disabled()) {
        return Ok(None);
    }
    let protocol = section.protocol.map_or_else(|| variables.protocol(), Ok)?;
    let timeout = match section.timeout {
        Some(span) => span.0,
        None => milliseconds(variables.get(OTEL_EXPORTER_OTLP_TIMEOUT), DEFAULT_TIMEOUT)?,
    };
    Ok(Some(Backend {
        url: variables.url(section.endpoint.as_deref(), protocol)?,
        wire: if protocol == Protocol::Grpc { Wire::Grpc } else { Wire::OtlpHttp },
        access: variables.complete(section.access())?,
        timeout,
        gzip: section.compression.map_or_else(|| variables.compression(), Ok)? == Compression::Gzip,
    }))
}

/// Whether a key or a variable asks for this signal in particular.
pub fn is_named(section: Option<&Otlp>, signal: &Signal, environment: Environment) -> bool {
    let own =
        [format!("OTEL_EXPORTER_OTLP_{}_ENDPOINT", signal.name), format!("OTEL_{}_EXPORTER", signal.name)];
    section.and_then(signal.enabled).is_some() || own.iter().any(|name| variable(environment, name).is_some())
}

pub fn metrics_interval(section: Option<&Otlp>, environment: Environment) -> Result<Duration> {
    match section.and_then(|section| section.metrics_interval) {
        Some(span) => Ok(span.0),
        None => milliseconds(variable(environment, "OTEL_METRIC_EXPORT_INTERVAL"), DEFAULT_METRICS_INTERVAL),
    }
}

/// `OTEL_RESOURCE_ATTRIBUTES`, and over them the config's labels.
pub fn resource_attributes(config: &Config) -> Labels {
    let detected = Resource::builder_empty().with_detector(Box::new(EnvResourceDetector::new())).build();
    let mut attributes: Labels =
        detected.iter().map(|(key, value)| (key.as_str(), value.to_string())).collect();
    attributes.extend(config.labels.iter().filter(|(_, value)| !value.is_empty()));
    attributes
}

/// A variable's name and value. An empty one counts as unset.
fn variable(environment: Environment, name: &str) -> Option<(String, String)> {
    let value = environment(name)?.trim().to_owned();
    (!value.is_empty()).then(|| (name.to_owned(), value))
}

fn milliseconds(variable: Option<(String, String)>, default: Duration) -> Result<Duration> {
    let Some((name, value)) = variable else { return Ok(default) };
    match value.parse() {
        Ok(millis @ 100..=3_600_000) => Ok(Duration::from_millis(millis)),
        _ => bail!("{name}={value}: write a number of milliseconds from 100 to 3600000"),
    }
}

struct Variables<'a> {
    signal: &'a Signal,
    environment: Environment<'a>,
}

impl Variables<'_> {
    /// The signal's own form of a general variable, else the general one.
    fn get(&self, general: &str) -> Option<(String, String)> {
        let own = general.replace("_OTLP_", &format!("_OTLP_{}_", self.signal.name));
        variable(self.environment, &own).or_else(|| variable(self.environment, general))
    }

    fn is(&self, name: &str, wanted: &str) -> bool {
        self.get(name).is_some_and(|(_, value)| value.eq_ignore_ascii_case(wanted))
    }

    fn is_disabled(&self) -> bool {
        self.is("OTEL_SDK_DISABLED", "true")
            || self.is(&format!("OTEL_{}_EXPORTER", self.signal.name), "none")
    }

    fn protocol(&self) -> Result<Protocol> {
        let Some((name, value)) = self.get(OTEL_EXPORTER_OTLP_PROTOCOL) else { return Ok(Protocol::Http) };
        match value.to_lowercase().as_str() {
            OTEL_EXPORTER_OTLP_PROTOCOL_HTTP_PROTOBUF => Ok(Protocol::Http),
            OTEL_EXPORTER_OTLP_PROTOCOL_GRPC => Ok(Protocol::Grpc),
            _ => bail!("{name}={value}: use http/protobuf or grpc"),
        }
    }

    fn compression(&self) -> Result<Compression> {
        let Some((name, value)) = self.get(OTEL_EXPORTER_OTLP_COMPRESSION) else {
            return Ok(Compression::Gzip);
        };
        match value.to_lowercase().as_str() {
            "gzip" => Ok(Compression::Gzip),
            "none" => Ok(Compression::None),
            _ => bail!("{name}={value}: use gzip or none"),
        }
    }

    fn url(&self, configured: Option<&str>, protocol: Protocol) -> Result<Uri> {
        let (path, default) = match protocol {
            Protocol::Http => (self.signal.http_path, "http://localhost:4318"),
            Protocol::Grpc => (self.signal.grpc_path, "http://localhost:4317"),
        };
        let (None, Some((name, value))) = (configured, self.get(OTEL_EXPORTER_OTLP_ENDPOINT)) else {
            return joined(configured.unwrap_or(default), path);
        };
        let url = match protocol {
            Protocol::Http if name != OTEL_EXPORTER_OTLP_ENDPOINT => joined(&value, ""),
            Protocol::Grpc if !value.contains("://") => {
                let scheme = if self.is(OTEL_EXPORTER_OTLP_INSECURE, "true") { "http" } else { "https" };
                joined(&format!("{scheme}://{value}"), path)
            }
            _ => joined(&value, path),
        };
        url.context(name)
    }

    /// Fills in the headers and TLS files that the config leaves open.
    fn complete(&self, mut access: Access) -> Result<Access> {
        let path = |name: &str| self.get(name).map(|(_, value)| PathBuf::from(value));
        let tls = &mut access.tls;
        tls.ca_file = tls.ca_file.take().or_else(|| path("OTEL_EXPORTER_OTLP_CERTIFICATE"));
        tls.cert_file = tls.cert_file.take().or_else(|| path("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE"));
        tls.key_file = tls.key_file.take().or_else(|| path("OTEL_EXPORTER_OTLP_CLIENT_KEY"));
        let (name, list) = self.get(OTEL_EXPORTER_OTLP_HEADERS).unwrap_or_default();
        for pair in list.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) =
                pair.split_once('=').with_context(|| format!("{name}: write it as name=value,name=value"))?;
            // A later header replaces an earlier one.
            access
                .headers
                .insert(0, inline_header(key.trim(), &percent_decode_str(value.trim()).decode_utf8_lossy()));
        }
        Ok(access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(section: Option<&Otlp>, signal: &Signal, variables: &[(&str, &str)]) -> Option<String> {
        let environment = |name: &str| {
            let found = variables.iter().find(|(own, _)| name == format!("OTEL_{own}"));
            found.map(|(_, value)| value.to_string())
        };
        backend(section, signal, &environment).unwrap().map(|backend| backend.url.to_string())
    }

    #[test]
    fn endpoints_follow_the_opentelemetry_specification() {
        let general = ("EXPORTER_OTLP_ENDPOINT", "http://collector:4318/base/");
        let own = ("EXPORTER_OTLP_METRICS_ENDPOINT", "https://metrics/ingest");
        assert_eq!(url(None, &METRICS, &[]), None);
        assert_eq!(url(None, &METRICS, &[general]).unwrap(), "http://collector:4318/base/v1/metrics");
        assert_eq!(url(None, &METRICS, &[general, own]).unwrap(), "https://metrics/ingest");
        assert_eq!(url(None, &PROFILES, &[own]), None);
        assert_eq!(url(None, &METRICS, &[general, ("METRICS_EXPORTER", "none")]), None);
        assert_eq!(url(None, &PROFILES, &[general, ("SDK_DISABLED", "TRUE")]), None);
        let bare = [("EXPORTER_OTLP_ENDPOINT", "collector:4317"), ("EXPORTER_OTLP_PROTOCOL", "grpc")];
        assert!(
            url(None, &METRICS, &bare).unwrap().starts_with("https://collector:4317/opentelemetry.proto.")
        );
    }

    #[test]
    fn a_signal_is_named_by_its_own_variables_and_not_by_the_general_ones() {
        for (set, wanted) in [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", false),
            ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", true),
            ("OTEL_METRICS_EXPORTER", true),
        ] {
            assert_eq!(is_named(None, &METRICS, &|name| (name == set).then(|| "x".into())), wanted, "{set}");
        }
    }

    #[test]
    fn the_config_wins_over_the_environment() {
        let section = Otlp { endpoint: Some("http://mine?key=1".into()), ..Otlp::default() };
        let theirs = [("EXPORTER_OTLP_PROFILES_ENDPOINT", "http://theirs")];
        assert_eq!(
            url(Some(&section), &PROFILES, &theirs).unwrap(),
            "http://mine/v1development/profiles?key=1"
        );
    }
}
