//! A flame graph as one interactive SVG file.

use anyhow::{Context, Result};
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};

use super::folded;
use crate::model::{Profile, ProfileKind};

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="60">
<text x="600" y="35" text-anchor="middle" font-family="sans-serif">No samples</text></svg>
"#;

/// Draws the profile. Slow calls are as wide as their time, the other kinds as their count.
pub fn svg(profile: &Profile, title: &str) -> Result<Vec<u8>> {
    let (unit, stacks) = match profile.kind {
        ProfileKind::Cpu => ("samples", folded::encode(profile)),
        ProfileKind::Slow => ("ns", folded::encode_with(profile, |sample| sample.value)),
        ProfileKind::Drops => ("packets", folded::encode(profile)),
        ProfileKind::Events => ("events", folded::encode(profile)),
    };
    if stacks.is_empty() {
        return Ok(EMPTY.into());
    }
    let mut options = Options::default();
    options.title = title.to_owned();
    options.count_name = unit.to_owned();
    // This palette gives `_[k]` frames a colour of their own.
    options.colors = Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, stacks.lines(), &mut svg).context("drawing the flame graph")?;
    Ok(svg)
}
