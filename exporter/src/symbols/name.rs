//! How a name that somebody typed relates to a symbol.

use std::borrow::Cow;

use super::variant::{self, Variant};
use crate::{binary::demangle, model::glob::Glob};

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
    /// The symbol is an instance of a template or generic, `Vec<int>::push` for `Vec::push`; or its name has
    /// other parts that nobody types: see [`plain_names`].
    Instance,
    /// The name is a glob. It counts only if nothing else fits.
    Glob,
}

/// A function's name, as it was typed.
pub(super) struct Name<'a> {
    text: &'a str,
    /// A part that the mangled form has too, so that few symbols need demangling.
    word: String,
    unwrapped: String,
    glob: Option<Glob>,
}

impl<'a> Name<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        // Operators and the best-known classes of `std` are mangled to abbreviations.
        let is_spelled_out = !text.contains("operator") && !text.contains("std::");
        let plain = without_type_arguments(&text.replace("->", ""));
        let mut words = plain.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        // Go writes a method of a pointer as `(*Tree).Insert`.
        let glob =
            text.replace("(*", "").contains(['*', '?']).then(|| Glob::parse(&text.replace("(*", r"(\*")));
        let word = if glob.is_some() { words.max_by_key(|word| word.len()) } else { words.next() };
        Self {
            text,
            word: word.filter(|_| is_spelled_out).unwrap_or_default().to_owned(),
            unwrapped: unwrapped(text),
            glob,
        }
    }

    pub(super) fn fit(&self, symbol: &str) -> Option<Fit> {
        if symbol == self.text {
            return Some(Fit::Exact);
        } else if !symbol.contains(&self.word) {
            return None;
        }
        let (function, variant) = variant::split(symbol);
        let (whole, original) = (readable(symbol), readable(function));
        let plain = plain_names(&original);
        let names = || plain.iter().map(String::as_str).chain([&*whole]);
        Some(match () {
            () if variant == Variant::Cold => return None,
            () if whole == self.text => Fit::Readable,
            () if original == self.text => Fit::Copy,
            () if function == self.text => Fit::MangledCopy,
            () if whole.strip_prefix(self.text).is_some_and(|rest| rest.starts_with('.')) => Fit::Suffixed,
            () if plain.iter().any(|name| name == self.text || *name == self.unwrapped) => Fit::Instance,
            () if names()
                .any(|name| name.strip_suffix(self.text).is_some_and(|path| path.ends_with("::"))) =>
            {
                Fit::LastSegments
            }
            () if self.glob.as_ref().is_some_and(|glob| {
                glob.matches(&original) || plain.iter().any(|name| glob.matches(name))
            }) =>
            {
                Fit::Glob
            }
            () => return None,
        })
    }
}

/// What people call a function, the likeliest first: without anonymous namespaces, and with and without type
/// arguments. Rust's `<Disk as Store>::get` is `Disk::get` and `Store::get`, under either mangling.
pub(super) fn plain_names(name: &str) -> Vec<String> {
    let name = name.replace("(anonymous namespace)::", "");
    let owners = match implementation(&name) {
        Some((owner, rest)) => {
            let (kind, interface) = owner
                .split_once(" as ")
                .or(owner.split_once(" for ").map(|(interface, kind)| (kind, interface)))
                .unzip();
            [kind.unwrap_or(owner)]
                .into_iter()
                .chain(interface)
                .map(|owner| format!("{}{rest}", owner.trim_start_matches('&').trim_start_matches("mut ")))
                .collect()
        }
        None => vec![name],
    };
    owners.into_iter().flat_map(|name| [without_type_arguments(&name), name]).collect()
}

/// What stands between the brackets of Rust's `<OWNER>::rest` or `module::<impl OWNER>::rest`, and the rest.
fn implementation(name: &str) -> Option<(&str, &str)> {
    let inside = name.strip_prefix('<').or_else(|| Some(name.split_once("::<impl ")?.1))?;
    let mut depth = 1;
    let end = inside.char_indices().find(|&(at, character)| {
        depth += i32::from(character == '<') - i32::from(character == '>' && !inside[..at].ends_with('-'));
        depth == 0
    })?;
    Some((&inside[..end.0], &inside[end.0 + 1..]))
}

/// `Disk::sync` for `<Disk>::sync`, which a profile of another build may have shown.
fn unwrapped(name: &str) -> String {
    implementation(name)
        .filter(|(owner, _)| !owner.contains(' '))
        .map_or_else(|| name.into(), |(owner, rest)| format!("{owner}{rest}"))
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
