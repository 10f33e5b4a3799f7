//! How a name that somebody typed relates to a symbol.

use std::borrow::Cow;

use super::variant::{self, Variant};
use crate::binary::demangle;

/// How a symbol answers to a name. Where one function is wanted, the earliest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    /// The name is the symbol.
    Exact,
    /// The name is the symbol as it is written in the source.
    Readable,
    /// The symbol is a compiler's copy of the function: `f.isra.0` for `f`.
    Copy,
    /// The same, where the name is a mangled one.
    MangledCopy,
    /// The symbol has some other suffix: `f.0` for `f`, or Go's `main.f.abi0` for `main.f`.
    Suffixed,
    /// The name is the symbol's last segments: `Cart::total` for `shop::Cart::total`.
    LastSegments,
    /// The symbol is an instance of a template or generic: `Vec<int>::push` for `Vec::push`.
    Instance,
}

/// A function's name, as it was typed.
pub(super) struct Name<'a> {
    text: &'a str,
    /// A part that the mangled form has too, so that few symbols need demangling.
    word: String,
}

impl<'a> Name<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        // Operators and the best-known classes of `std` are mangled to abbreviations.
        let is_spelled_out = !text.contains("operator") && !text.contains("std::");
        let plain = without_type_arguments(&text.replace("->", ""));
        let word = plain.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next();
        Self { text, word: word.filter(|_| is_spelled_out).unwrap_or_default().to_owned() }
    }

    pub(super) fn fit(&self, symbol: &str) -> Option<Fit> {
        if symbol == self.text {
            return Some(Fit::Exact);
        } else if !symbol.contains(&self.word) {
            return None;
        }
        let (function, variant) = variant::split(symbol);
        let (whole, original) = (readable(symbol), readable(function));
        Some(match () {
            () if variant == Variant::Cold => return None,
            () if whole == self.text => Fit::Readable,
            () if original == self.text => Fit::Copy,
            () if function == self.text => Fit::MangledCopy,
            () if whole.strip_prefix(self.text).is_some_and(|rest| rest.starts_with('.')) => Fit::Suffixed,
            () if without_type_arguments(&original) == self.text => Fit::Instance,
            () if whole.strip_suffix(self.text).is_some_and(|path| path.ends_with("::")) => Fit::LastSegments,
            () => return None,
        })
    }
}

/// As [`demangle`], without its cost for the many symbols that are not mangled.
pub(super) fn readable(symbol: &str) -> Cow<'_, str> {
    let is_plain = !symbol.starts_with("_Z") && !symbol.starts_with("_R") && !symbol.contains('@');
    if is_plain { symbol.into() } else { demangle(symbol.as_bytes()).into() }
}

/// The last `count` segments of a name: for 1, `total` of `shop::Cart::total`.
pub fn last_segments(name: &str, count: usize) -> &str {
    name.rmatch_indices("::").nth(count - 1).map_or(name, |(start, _)| &name[start + 2..])
}

/// `Vec<int>::push` as `Vec::push`, and Go's `main.Sum[go.shape.int]` as `main.Sum`.
fn without_type_arguments(name: &str) -> String {
    let mut depth = 0u32;
    let outside = name.chars().filter(|character| {
        let was_outside = depth == 0;
        match character {
            '<' | '[' => depth += 1,
            '>' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was_outside && depth == 0
    });
    outside.collect::<String>().replace("::::", "::").trim_end_matches("::").to_owned()
}
