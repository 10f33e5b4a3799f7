//! Learns what a field means from how the kernel prints it: the `print fmt` line of an event's format.

use super::{catalog::Declared, meaning::Meaning};
use crate::config::events::filter;

/// The kernel's enumerators, which a format may leave as names.
pub trait Enumerators {
    /// The values of those names that the kernel has.
    fn values_of(&self, names: &[&str]) -> Vec<(i64, String)>;
    /// The members of `enum NAME`.
    fn members_of(&self, name: &str) -> Vec<(i64, String)>;
}

/// The meaning of a field of an event with this format.
pub fn meaning(format: &str, field: &Declared, enumerators: &impl Enumerators) -> Meaning {
    let line = format.split_once("print fmt: ").map_or("", |(_, line)| line.trim());
    let (arguments, own) = (split(line), format!("REC->{}", field.name));
    let is_own = |argument: &str| plain(argument) == own;
    let mut printed = conversions(arguments.first().unwrap_or(&"")).into_iter().zip(arguments.iter().skip(1));
    let by_conversion =
        printed.find_map(|(conversion, argument)| match (conversion.as_bytes(), field.size) {
            _ if !is_own(argument) => None,
            ([b'p', b'S' | b's' | b'F' | b'f' | b'B', ..], 8) => Some(Meaning::Code),
            ([b'p', b'I' | b'i', b'4', ..], 4) | ([b'p', b'I' | b'i', b'6', ..], 16) => {
                Some(Meaning::Address)
            }
            ([b'p', b'I' | b'i', b'S', ..], 16..=48) => Some(Meaning::SocketAddress),
            _ => None,
        });
    let by_table = || {
        let symbolic = calls(line, "__print_symbolic(").find(|(parts, _)| is_own(parts[0]));
        symbolic.map(|(parts, _)| Meaning::Enum(table(&parts, enumerators))).or_else(|| {
            let (parts, after) = calls(line, "__print_flags(")
                .find(|(parts, _)| is_own(parts[0]) || parts[0].starts_with(&format!("{own} & ")))?;
            // As in `REC->state ? __print_flags(...) : "R"`.
            let zero = after
                .strip_prefix(" : \"")
                .and_then(|rest| rest.split('"').next())
                .filter(|name| !name.is_empty());
            Some(Meaning::Flags(
                zero.map(|name| (0, name.into())).into_iter().chain(table(&parts, enumerators)).collect(),
            ))
        })
    };
    let by_type = || match (field.c_type.trim_start_matches("const "), &*field.name) {
        ("dev_t", _) => Meaning::Device,
        ("int", "sig") => Meaning::Signal,
        // Linux 6.1 prints these as bare pointers.
        ("void *", "location" | "function" | "caller") => Meaning::Code,
        ("int" | "long" | "ssize_t", "ret" | "err" | "error" | "retval") => Meaning::Result,
        (c_type, _) => c_type
            .strip_prefix("enum ")
            .map_or(Meaning::Plain, |name| Meaning::Enum(enumerators.members_of(name))),
    };
    let is_number = field.field.is_some_and(|field| !field.storage.is_text());
    by_conversion.or_else(|| is_number.then(|| by_table().unwrap_or_else(by_type))).unwrap_or_default()
}

/// The parts between the commas that are in no quotes or brackets, up to a bracket that closes none.
fn split(text: &str) -> Vec<&str> {
    split_with_rest(text).0
}

fn split_with_rest(text: &str) -> (Vec<&str>, &str) {
    let (mut parts, mut start, mut depth, mut is_quoted, mut is_escaped) = (Vec::new(), 0, 0, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'(' | b'{' | b'[' => depth += 1,
            b')' | b'}' | b']' if depth == 0 => {
                return ([parts, vec![text[start..at].trim()]].concat(), &text[at + 1..]);
            }
            b')' | b'}' | b']' => depth -= 1,
            b',' if depth == 0 => parts.push(text[std::mem::replace(&mut start, at + 1)..at].trim()),
            _ => {}
        }
    }
    ([parts, vec![text[start..].trim()]].concat(), "")
}

/// The arguments of each call of a function, and what follows it.
fn calls<'a>(line: &'a str, function: &'a str) -> impl Iterator<Item = (Vec<&'a str>, &'a str)> {
    line.match_indices(function).map(move |(at, _)| split_with_rest(&line[at + function.len()..]))
}

/// For each argument that a format string takes, its conversion without flags or width.
fn conversions(text: &str) -> Vec<&str> {
    let (mut found, mut rest) = (Vec::new(), text);
    while let Some((_, after)) = rest.split_once('%') {
        let conversion = after.trim_start_matches(|c: char| c.is_ascii_digit() || "#-+ .*hlLzt".contains(c));
        found.extend(after[..after.len() - conversion.len()].matches('*'));
        found.extend((!after.starts_with('%')).then_some(conversion));
        rest = conversion.get(1..).unwrap_or_default();
    }
    found
}

/// An expression without its casts, parentheses and `&`.
fn plain(expression: &str) -> &str {
    let inner = expression.trim_end_matches([')', ' ']);
    let start = inner.rfind(['(', ')']).map_or(0, |at| at + 1);
    let is_cast =
        inner[..start].bytes().all(|byte| byte.is_ascii_alphanumeric() || b"()*&_ ".contains(&byte));
    if is_cast { inner[start..].trim_start_matches([' ', '&']) } else { expression }
}

/// The entries `{ value, "name" }` whose value is a number, a shifted one, or an enumerator.
fn table(parts: &[&str], enumerators: &impl Enumerators) -> Vec<(i64, String)> {
    let entry = |part: &&'_ str| match split(part.strip_prefix('{')?)[..] {
        [value, name] => Some((value.to_owned(), name.strip_prefix('"')?.strip_suffix('"')?.to_owned())),
        _ => None,
    };
    let entries: Vec<_> = parts.iter().filter_map(entry).collect();
    let words = entries.iter().flat_map(|(value, _)| value.split("<<").map(plain));
    let unknown: Vec<_> =
        words.filter(|word| word.starts_with(|c: char| c.is_ascii_uppercase() || c == '_')).collect();
    let known = if unknown.is_empty() { Vec::new() } else { enumerators.values_of(&unknown) };
    let operand = |text: &str| {
        let named = known.iter().find(|(_, name)| name == plain(text)).map(|(value, _)| *value);
        named.or_else(|| {
            filter::number(plain(text).trim_end_matches(['u', 'U', 'l', 'L'])).map(|number| number as i64)
        })
    };
    let value = |text: &str| match text.split_once("<<") {
        Some((bits, shift)) => operand(bits)?.checked_shl(operand(shift)?.try_into().ok()?),
        None => operand(text),
    };
    entries.iter().filter_map(|(text, name)| Some((value(text)?, name.clone()))).collect()
}

#[cfg(test)]
mod tests {
    use super::{super::catalog::parse_format, *};

    struct Kernel;

    impl Enumerators for Kernel {
        fn values_of(&self, names: &[&str]) -> Vec<(i64, String)> {
            names.iter().filter(|name| **name == "TCP_CLOSE").map(|name| (7, name.to_string())).collect()
        }

        fn members_of(&self, name: &str) -> Vec<(i64, String)> {
            vec![(1, name.to_uppercase())]
        }
    }

    fn meaning_of(declaration: &str, size: u32, printing: &str) -> Meaning {
        let format =
            format!("field:{declaration}; offset:8; size:{size}; signed:0;\nprint fmt: {printing}\n");
        meaning(&format, &parse_format(&format)[0], &Kernel)
    }

    #[test]
    fn a_conversion_is_matched_with_its_argument() {
        let printing =
            r#""a=%d%% \"%.*s\", at=%pS, from=%pI4", f(1, 2), 3, ",", (void *)REC->at, &REC->from"#;
        assert_eq!(meaning_of("unsigned long at", 8, printing), Meaning::Code);
        assert_eq!(meaning_of("__be32 from", 4, printing), Meaning::Address);
        assert_eq!(meaning_of("unsigned long a", 8, printing), Meaning::Plain);
        assert_eq!(meaning_of("void * location", 8, r#""at %p", REC->location"#), Meaning::Code);
        assert_eq!(
            meaning_of("unsigned long at", 8, r#""%pS", (void *)(_stext + (REC->at))"#),
            Meaning::Plain
        );
    }

    #[test]
    fn a_table_gives_names_only_to_the_field_itself() {
        let names =
            |pairs: &[(i64, &str)]| pairs.iter().map(|&(value, name)| (value, name.to_owned())).collect();
        let table = r#"{ 0x2, "TWO" }, { TCP_CLOSE, "CLOSE" }, { (1UL << 4), "BIT" }, { GONE, "X" }, { -1, ((void *)0) }"#;
        let all = [(2, "TWO"), (7, "CLOSE"), (16, "BIT")];
        let of =
            |call: &str| meaning_of("int state", 4, &format!(r#""%s", {}"#, call.replace("TABLE", table)));
        assert_eq!(of("__print_symbolic(REC->state, TABLE)"), Meaning::Enum(names(&all)));
        assert_eq!(of("__print_symbolic(((REC->state) >> 13), TABLE)"), Meaning::Plain);
        let flags = of(r#"REC->state ? __print_flags(REC->state & (255), "|", TABLE) : "R""#);
        assert_eq!(flags, Meaning::Flags(names(&[&[(0, "R")], &all[..]].concat())));
        assert_eq!(meaning_of("enum mode m", 4, r#""%d", REC->m"#), Meaning::Enum(names(&[(1, "MODE")])));
    }
}
