//! Folded stacks: `comm;root;...;leaf count`, one to a line.

use std::{cmp::Ordering, fmt::Write, sync::Arc};

use crate::model::{Profile, Sample};

/// The profile's stacks with their counts, sorted. Kernel frames end in `_[k]`.
pub fn encode(profile: &Profile) -> String {
    encode_with(profile, |sample| sample.count)
}

/// Folded stacks with another weight than the count.
pub(super) fn encode_with(profile: &Profile, weight: impl Fn(&Sample) -> u64) -> String {
    // Sorting samples rather than lines keeps the text in memory only once.
    let mut samples: Vec<&Sample> = profile.samples.iter().collect();
    samples.sort_unstable_by(|left, right| order(left, right));
    let mut text = String::new();
    for same in samples.chunk_by(|left, right| order(left, right).is_eq()) {
        for (depth, (name, is_kernel)) in path(same[0], 0).enumerate() {
            if depth > 0 {
                text.push(';');
            }
            push_name(&mut text, name);
            if is_kernel {
                text.push_str("_[k]");
            }
        }
        let _ = writeln!(text, " {}", same.iter().map(|sample| weight(sample)).sum::<u64>());
    }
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
    let comm = Some(sample.labels.get("comm")).filter(|comm| !comm.is_empty()).unwrap_or("[unknown]");
    let frames = sample.stack.frames().iter().rev().skip(skipped);
    let functions =
        frames.flat_map(|frame| frame.lines.iter().rev().map(|line| (&*line.function, frame.is_kernel())));
    std::iter::once((comm, false)).chain(functions)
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
