//! The names that compilers give to copies and pieces of a function.

const SUFFIXES: [&str; 7] = [".isra.", ".constprop.", ".part.", ".cold", ".llvm.", ".lto_priv.", ".__uniq."];

/// What a symbol is of the function that it is named for. The lower, the better to probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    /// The function, or a copy that some callers use in its place.
    Whole,
    /// Its body without the first tests. The whole function, if it is left, calls this.
    Part,
    /// Unlikely branches, which are jumped to and never called.
    Cold,
}

/// The function that a symbol comes from, and what it is of it.
pub fn split(symbol: &str) -> (&str, Variant) {
    let start = symbol.match_indices('.').map(|(start, _)| start).find(|&start| {
        let rest = &symbol[start..];
        SUFFIXES.iter().any(|suffix| rest.starts_with(suffix))
            && rest.strip_prefix(".cold").is_none_or(|after| after.is_empty() || after.starts_with('.'))
    });
    let (function, suffix) = symbol.split_at(start.unwrap_or(symbol.len()));
    match suffix {
        _ if suffix.contains(".cold") => (function, Variant::Cold),
        _ if suffix.contains(".part.") => (function, Variant::Part),
        _ => (function, Variant::Whole),
    }
}

/// Whether `symbol` names a part that the compiler moved out of `function`: `f.cold`, `f.cold.3`.
pub fn is_cold_part(symbol: &str, function: &str) -> bool {
    let rest = symbol.strip_prefix(function).and_then(|rest| rest.strip_prefix(".cold"));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The symbols that this one may call to do its work, if it is a C++ constructor or destructor. A class has up to
/// three of each: the deleting destructor calls the complete one, and a complete one calls that of the base. GCC may
/// put the body in a fourth, which all of them call.
pub fn inner_names(symbol: &str) -> impl Iterator<Item = String> {
    const OUTERMOST_FIRST: [&[&str]; 2] = [&["D0E", "D1E", "D2E", "D4E"], &["C1E", "C2E", "C4E"]];
    let kinds = OUTERMOST_FIRST.into_iter().filter(|_| symbol.starts_with("_Z"));
    let pairs = kinds.flat_map(|all| {
        (0..all.len()).flat_map(move |at| all[at + 1..].iter().map(move |inner| (all[at], inner)))
    });
    pairs.filter_map(|(outer, inner)| {
        symbol.rsplit_once(outer).map(|(class, rest)| format!("{class}{inner}{rest}"))
    })
}
