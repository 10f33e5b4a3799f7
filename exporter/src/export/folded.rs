//! Folded stacks: `comm;root;...;leaf count`, one to a line.

use std::{cmp::Ordering, fmt::Write, sync::Arc};

use crate::model::{Profile, Sample};

/// The profile's stacks with their counts, sorted; elapsed time counts in nanoseconds. Kernel frames
/// end in `_[k]`.
pub fn encode(profile: &Profile) -> String {
    lines(profile).collect()
}

/// The lines of [`encode`], made one at a time.
pub fn lines(profile: &Profile) -> impl Iterator<Item = String> {
    let mut samples: Vec<&Sample> = profile.samples.iter().collect();
    samples.sort_unstable_by(|left, right| order(left, right));
    let weight = |sample: &&Sample| profile.weight_of(sample);
    let stacks = samples.chunk_by(|left, right| order(left, right).is_eq());
    let counted: Vec<_> = stacks.map(|same| (same[0], same.iter().map(weight).sum())).collect();
    counted.into_iter().map(|(sample, count)| line(path(sample, 0), count))
}

/// The line of a stack whose names are given from the root, each with whether it is the kernel's.
pub(super) fn line<'a>(path: impl Iterator<Item = (&'a str, bool)>, count: u64) -> String {
    let mut text = String::new();
    for (name, is_kernel) in path {
        push_name(&mut text, if name.trim().is_empty() { "[unknown]" } else { name });
        text.push_str(if is_kernel { "_[k];" } else { ";" });
    }
    text.pop();
    // Such a line would be a comment.
    if text.trim_start().starts_with("# ") || text.trim() == "#" {
        text = text.replacen('#', "#_", 1);
    }
    let _ = writeln!(text, " {count}");
    text
}

/// By name. The outer frames that both stacks share need no look.
fn order(left: &Sample, right: &Sample) -> Ordering {
    let pairs = left.stack.frames().iter().rev().zip(right.stack.frames().iter().rev());
    let shared = pairs.take_while(|(left, right)| Arc::ptr_eq(left, right)).count();
    path(left, shared).cmp(path(right, shared))
}

/// The names from the process to the leaf, but for `skipped` outer frames, and whether each is the kernel's.
fn path(sample: &Sample, skipped: usize) -> impl Iterator<Item = (&str, bool)> {
    let frames = sample.stack.frames().iter().rev().skip(skipped);
    let functions =
        frames.flat_map(|frame| frame.lines.iter().rev().map(|line| (&*line.function, frame.is_kernel())));
    sample.process().map(|name| (name, false)).into_iter().chain(functions)
}

/// Appends a name without what readers take for syntax: a separator, a line's end, or a trailing
/// number, which would make the line a differential one.
fn push_name(text: &mut String, name: &str) {
    let number =
        name.rsplit_once(' ').filter(|(_, last)| last.bytes().all(|b| b.is_ascii_digit() || b == b'.'));
    let plain = number.map_or(name, |(first, _)| first);
    text.extend(plain.chars().map(|character| match character {
        ';' => ':',
        _ if character.is_control() => '\u{fffd}',
        _ => character,
    }));
    if let Some((_, last)) = number {
        text.push('_');
        text.push_str(last);
    }
}
