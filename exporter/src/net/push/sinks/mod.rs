//! The kinds of sink. Each is a module here, and a line in [`ALL`].

mod otlp_metrics;
mod otlp_profiles;
mod pyroscope;

use anyhow::Result;

use super::{otlp_settings::Environment, parcel::Encoder, sink::Settings};
use crate::config::Config;

pub const ALL: &[SinkKind] = &[pyroscope::SINK, otlp_profiles::SINK, otlp_metrics::SINK];

pub struct SinkKind {
    /// The `sink` label, and the `source` of its losses.
    pub name: &'static str,
    pub content: Content,
    /// `None` if the sink is not asked for.
    pub settings: fn(&Inputs) -> Result<Option<Settings>>,
}

/// What a sink sends.
pub enum Content {
    /// The stacks of every window, in the messages of this encoder.
    Profiles(Encoder),
    /// All metrics, in OTLP.
    Metrics,
}

/// What a sink's settings are made from.
pub struct Inputs<'a> {
    pub config: &'a Config,
    /// The node's name under that config.
    pub node: &'a str,
    pub environment: Environment<'a>,
}
