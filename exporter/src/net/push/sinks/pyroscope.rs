//! Profiles, to Pyroscope's push API.

use anyhow::Result;

use super::{Content, Inputs, SinkKind};
use crate::{
    config::export::Compression,
    export::pyroscope,
    net::push::{
        backend::{Backend, DEFAULT_TIMEOUT, inline_header, joined},
        sink::Settings,
        wire::Wire,
    },
};

pub const SINK: SinkKind =
    SinkKind { name: "pyroscope", content: Content::Profiles(pyroscope::encode), settings };

fn settings(&Inputs { config, .. }: &Inputs) -> Result<Option<Settings>> {
    let Some(section) = &config.export.pyroscope else { return Ok(None) };
    let mut access = section.access();
    access.headers.extend(section.tenant.iter().map(|tenant| inline_header("x-scope-orgid", tenant)));
    let backend = Backend {
        url: joined(&section.url, "/push.v1.PusherService/Push")?,
        wire: Wire::Connect,
        access,
        timeout: section.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0),
        gzip: section.compression != Some(Compression::None),
    };
    Ok(Some(Settings {
        backend,
        labels: config.labels.iter().collect(),
        interval: config.window.0,
        is_optional: false,
    }))
}
