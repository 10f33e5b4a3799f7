//! Profiles, over OTLP.

use anyhow::Result;

use super::{Content, Inputs, SinkKind};
use crate::{
    export::otlp,
    net::push::{otlp_settings, sink::Settings},
};

pub const SINK: SinkKind =
    SinkKind { name: "otlp_profiles", content: Content::Profiles(otlp::profiles::encode), settings };

fn settings(&Inputs { config, environment, .. }: &Inputs) -> Result<Option<Settings>> {
    let backend = otlp_settings::backend(config.export.otlp.as_ref(), &otlp_settings::PROFILES, environment)?;
    Ok(backend.map(|backend| Settings {
        backend,
        labels: otlp_settings::resource_attributes(config),
        interval: config.window.0,
        is_optional: false,
    }))
}
