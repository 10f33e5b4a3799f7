//! A flame graph as one interactive SVG file.

use anyhow::{Context, Result};
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};

use super::{folded, tree::call_tree};
use crate::model::{Measure, Profile};

/// Several to each pixel, and a bound on the memory that drawing takes.
const MAX_NODES: usize = 16_384;

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="60">
<text x="600" y="35" text-anchor="middle" font-family="sans-serif">No samples</text></svg>
"#;

/// Draws the profile. Stacks of elapsed time are as wide as that time, the others as their count.
pub fn svg(profile: &Profile, title: &str) -> Result<Vec<u8>> {
    let (unit, per_unit) = match profile.kind.measure {
        Measure::SampledTime => (profile.kind.counted, profile.period.max(1)),
        Measure::ElapsedTime => ("ns", 1),
        Measure::Count => (profile.kind.counted, 1),
    };
    let (mut path, mut stacks) = (Vec::new(), Vec::new());
    for node in call_tree(profile, MAX_NODES, true).iter().skip(1) {
        path.truncate(node.depth - 1);
        path.push((node.name, node.is_kernel));
        if node.own > 0 {
            stacks.push(folded::line(path.iter().copied(), (node.own + per_unit / 2) / per_unit));
        }
    }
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
    flamegraph::from_lines(&mut options, stacks.iter().map(String::as_str), &mut svg)
        .context("drawing the flame graph")?;
    Ok(svg)
}
