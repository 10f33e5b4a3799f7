//! Where the parser and people disagree on syntax. Configs are YAML 1.2, but libyaml, under
//! `serde_yaml`, scans YAML 1.1. Nothing here adds or removes a line.

use std::collections::{HashMap, HashSet};

use regex_lite::{Captures, Regex};
use serde::{Deserialize, de::IgnoredAny};

use super::Mistake;

/// The start of Unicode's last private plane.
const PRIVATE: u32 = 0x10_0000;
/// The most text that is parsed to translate one file.
const MAX_WORK: usize = 4 << 20;
/// What 1.1 refuses or misreads, if it is syntax and not part of a string or a comment.
const SUSPECTS: &str = r#"(?mRx)
      ^[\ -]*[-:] (\ *\t[\ \t]*)       # a tab after a dash
    | ^\ * (?<blank>\t[\ \t]*) (?:\#|$) # a tab on an empty line
    | ^\ + (\t[\ \t]*) [^:\r\n]*$      # a tab after the indentation
    | ^(%[A-SU-Z].*) | ^(?<end>\.\.\.) # a directive; a document's end
    | ([&*][^\s,\[\]{}]+)              # an anchor or alias
    | (!!(?:bool|int|float|null)\b)    # a type, which the key decides anyway
    # Between brackets:
    | [\s\[{,] (?: (?<sign>[:?]) [^\s,\[\]{}] | ([>|]) ) # text that starts with a sign
    | (:) [,\]}]                                       # a key without a value
    | " (\ *\r?\n\s*:) | [\w'] (\ *\r?\n\s*:) \s         # a colon on the line after its key
"#;
/// Text may start with these, but between brackets 1.1 takes them for syntax.
const SIGNS: &str = ":?>|";
pub const BAD_SYNTAX: &str = "not valid YAML";

/// Characters that libyaml refuses, or takes for line breaks, even in a comment.
fn is_awkward(c: char) -> bool {
    (c.is_control() && !"\t\n\r".contains(c)) || "\u{2028}\u{2029}\u{fffe}\u{ffff}".contains(c)
}

/// The character that stands for `c` while the parser reads.
fn stand_in(c: char) -> char {
    char::from_u32(PRIVATE + c as u32).unwrap_or(c)
}

pub fn escape(c: char) -> char {
    if is_awkward(c) { stand_in(c) } else { c }
}

pub fn unescape(c: char) -> char {
    let original = (c as u32).checked_sub(PRIVATE).and_then(char::from_u32);
    original.filter(|&c| is_awkward(c) || SIGNS.contains(c)).unwrap_or(c)
}

/// Whether the parser could accept the text and yet read something else. It takes `[?a]` for `[a:]`.
pub fn may_be_misread(text: &str) -> bool {
    !has_simple_anchors(text) || words(text).any(|word| word.starts_with('?'))
}

/// Rewrites a file that the parser would refuse or misread for its dialect alone.
pub(super) fn translate(text: &str) -> Result<String, Mistake> {
    // Before the first token, a tab cannot be meant as indentation.
    let preamble = Regex::new(r"\A(?:\s|---|[#%].*)*").expect("the pattern is valid");
    let text = preamble.replace(text, |found: &Captures<'_>| found[0].replace('\t', " ")).into_owned();
    let (mut out, mut done, mut work, mut anchors) = (String::new(), 0, 0, HashMap::new());
    for found in Regex::new(SUSPECTS).expect("the pattern is valid").captures_iter(&text) {
        let part = found.iter().skip(1).flatten().next().expect("each alternative has a group");
        let old = part.as_str();
        out += &text[done..part.start()];
        (done, work) = (part.end(), work + out.len());
        if work > MAX_WORK {
            return if has_simple_anchors(&text) {
                Ok(text)
            } else {
                Err(Mistake::new(
                    0,
                    "",
                    "too many anchors; give each a name of its own, of letters and digits",
                ))
            };
        }
        let is_sign = found.name("sign").is_some() || [">", "|"].contains(&old);
        let is_syntax = match old {
            // A comment ends a plain scalar, but not a block scalar.
            _ if found.name("blank").or(found.name("end")).is_some() => {
                token_may_follow(&out, &format!("#\n{}", out.rsplit('\n').next().unwrap_or_default()))
            }
            _ if old.starts_with('%') && !text[done..].contains("\n---") => false,
            // A comma ends a token only between brackets.
            _ if is_sign => token_may_follow(&out, "") && token_may_follow(&out, "x,"),
            _ if old.trim_start() == ":" => token_may_follow(&out, ","),
            _ => token_may_follow(&out, if old.trim().is_empty() { " " } else { "" }),
        };
        out += &match old.split_at(1) {
            _ if !is_syntax => old.to_owned(),
            (".", _) => "---".to_owned(),
            ("&", name) => format!("&a{}", anchors.entry(name).insert_entry(done).get()),
            ("*", name) => anchors.get(name).map_or(old.to_owned(), |at| format!("*a{at}")),
            _ if is_sign => old.chars().map(stand_in).collect(),
            _ if old.trim_start() == ":" => format!(":{} ", old.trim_end_matches(':')),
            _ => " ".repeat(old.len()),
        };
    }
    Ok(out + &text[done..])
}

/// `serde_yaml` 0.9 mixes anchors up once a name is used twice.
fn has_simple_anchors(text: &str) -> bool {
    let mut seen = HashSet::new();
    let mut names =
        words(text).filter_map(|word| word.strip_prefix('&')).filter(|name| !["", "&"].contains(name));
    names.all(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) && seen.insert(name))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",[]{}".contains(c))
}

/// Asks the parser whether a text ends between tokens: there, and only there, it refuses an `@`.
fn token_may_follow(start: &str, more: &str) -> bool {
    let text = format!("{start}{more}@");
    let error =
        serde_yaml::Deserializer::from_str(&text).find_map(|part| IgnoredAny::deserialize(part).err());
    error.is_some_and(|error| {
        error.location().is_some_and(|place| place.index() == text.len() - 1)
            && error.to_string().contains("cannot start any token")
    })
}

/// The parser's complaint with a likely fix. The line is never quoted, since it may hold a secret.
pub fn advice(text: &str, line: usize, complaint: &str) -> String {
    let above = |lines: usize| text.lines().nth(line.saturating_sub(lines + 1)).unwrap_or_default();
    let here = above(0);
    // These two are serde's, and repeat keys and values.
    if complaint.contains("invalid type") {
        return "a key must be a name; fill in any {{ template }}, or put the value in quotes".to_owned();
    } else if complaint.contains("invalid value") {
        return format!("{BAD_SYNTAX} (the value does not fit its `!!` tag); remove the tag");
    }
    let fix = if here.contains('\u{a0}') || above(1).contains('\u{a0}') {
        "there is a no-break space here or on the line above; type a plain one"
    } else if here.trim_start_matches(' ').starts_with(char::is_whitespace) {
        "indent with spaces, not tabs"
    } else if here.starts_with("```") {
        "remove the Markdown fence"
    } else if complaint.contains("anchor") || complaint.contains("alias") {
        "define an anchor with `&name` before `*name`, and quote a value that starts with `*` or `&`"
    } else if complaint.contains("a tag") {
        "quote a value that starts with `!`"
    } else if here.contains("]:") {
        "put an IPv6 address in quotes"
    } else {
        "check the indentation, quotes and brackets here and on the line above"
    };
    format!("{BAD_SYNTAX} ({complaint}); {fix}")
}
