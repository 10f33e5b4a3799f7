//! A flame graph as one interactive SVG file.

use anyhow::{Context, Result};
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};
use maud::html;

use super::{
    folded,
    tree::{Node, call_tree_within},
};
use crate::model::{Measure, Profile, text::printable, time::utc_span};

/// Several to each pixel.
const MAX_NODES: usize = 16_384;
/// About what one box takes without its name, while it is drawn.
const BOX_BYTES: usize = 512;

/// Draws the profile. Stacks of elapsed time are as wide as that time, the others as their count. The
/// lightest are drawn as one if all would take more memory than `room`. A saved graph still says where and when
/// it was taken, and with `why_empty` why it has no stacks.
pub fn svg(profile: &Profile, title: &str, node: &str, why_empty: &str, room: usize) -> Result<Vec<u8>> {
    let (unit, per_unit) = match profile.kind.measure {
        Measure::SampledTime => (profile.kind.counted, profile.period.max(1)),
        Measure::ElapsedTime => ("ns", 1),
        Measure::Count => (profile.kind.counted, 1),
    };
    let (mut path, mut stacks) = (Vec::new(), Vec::new());
    for node in
        call_tree_within(std::slice::from_ref(profile), MAX_NODES, true, room, drawing_bytes).iter().skip(1)
    {
        path.truncate(node.depth - 1);
        path.push((node.name, node.is_kernel));
        if node.own > 0 {
            stacks.push(
                folded::line(path.iter().copied(), (node.own + per_unit / 2) / per_unit).into_boxed_str(),
            );
        }
    }
    let subtitle = format!("{node}, {}", utc_span(profile.start, profile.end));
    if stacks.is_empty() {
        let lines = [title, &subtitle, "No samples", why_empty];
        let empty = html! {
            svg xmlns="http://www.w3.org/2000/svg" width="1200" height="120" font-family="sans-serif" font-size="14" {
                @for (row, line) in (1..).zip(lines) { text x="600" y=(25 * row) text-anchor="middle" { (printable(line.as_bytes())) } }
            }
        };
        return Ok((empty.into_string() + "\n").into());
    }
    let mut options = Options::default();
    (options.title, options.subtitle) = (title.to_owned(), Some(printable(subtitle.as_bytes())));
    options.count_name = unit.to_owned();
    // This palette gives `_[k]` frames a colour of their own.
    options.colors = Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, stacks.iter().map(|line| &**line), &mut svg)
        .context("drawing the flame graph")?;
    Ok(svg)
}

/// inferno takes each stack as a line with all its names, and writes each box's name twice, escaped.
fn drawing_bytes(nodes: &[Node]) -> usize {
    let (mut line_bytes, mut sum) = (vec![0], 0);
    for node in nodes {
        line_bytes.truncate(node.depth.max(1));
        let line = line_bytes[line_bytes.len() - 1] + node.name.len() + "_[k];".len();
        line_bytes.push(line);
        let escaped = node.name.len() + 5 * node.name.matches(['<', '>', '&', '"', '\'']).count();
        sum += BOX_BYTES + 2 * escaped + if node.own > 0 { line } else { 0 };
    }
    sum
}
