//! The OTLP messages that the OpenTelemetry SDK cannot make: profiles, and histograms that were
//! counted elsewhere.

pub mod metrics;
pub mod profiles;

use opentelemetry::InstrumentationScope;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};

/// The scope of all that pilotlight sends.
pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("pilotlight").with_version(env!("CARGO_PKG_VERSION")).build()
}

fn string(text: &str) -> Option<AnyValue> {
    Some(AnyValue { value: Some(any_value::Value::StringValue(text.to_owned())) })
}

fn attribute((key, value): (&str, &str)) -> KeyValue {
    KeyValue { key: key.to_owned(), value: string(value), ..Default::default() }
}
