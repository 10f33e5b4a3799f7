//! Label selectors in PromQL's syntax: `{comm="nginx", pod=~"web-.*"}`.

use std::{collections::BTreeSet, str::FromStr};

use pilotlight_bpf::allocator::Gauge;
use regex_lite::{Regex, RegexBuilder};

use crate::model::text::did_you_mean;

const MAX_MATCHERS: usize = 64;
const MAX_TEXT_BYTES: usize = 32 << 10;
const MAX_REGEX_BYTES: usize = 256 << 10;
/// The most memory that matching with all of a selector's regular expressions may take.
const MAX_MATCHING_BYTES: usize = 2 << 20;

/// Conditions that must all hold. As in Prometheus, a missing label has the empty value.
#[derive(Clone, Debug, Default)]
pub struct Selector(Vec<Matcher>);

#[derive(Clone, Debug)]
struct Matcher {
    name: String,
    test: Test,
    negated: bool,
}

#[derive(Clone, Debug)]
enum Test {
    OneOf(Vec<String>),
    Matches(Regex),
}

impl Selector {
    /// Adds the condition that a label has one of these values.
    pub fn require(&mut self, name: &str, values: Vec<String>) {
        self.0.push(Matcher { name: name.to_owned(), test: Test::OneOf(values), negated: false });
    }

    /// Whether the labels whose values `label` gives meet every condition.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> &'a str) -> bool {
        self.0.iter().all(|matcher| matcher.accepts(label(&matcher.name)))
    }

    /// The first condition that none of a label's `values` meets, in words.
    pub fn unmet<'a>(&self, values: impl Fn(&str) -> BTreeSet<&'a str>) -> Option<String> {
        self.0.iter().find_map(|matcher @ Matcher { name, test, negated }| {
            let values =
                Some(values(name)).filter(|values| !values.iter().any(|value| matcher.accepts(value)))?;
            Some(match (test, negated) {
                _ if values.iter().all(|value| value.is_empty()) => format!("none has the label {name}"),
                (Test::OneOf(wanted), false) if wanted.len() == 1 => {
                    format!(
                        "none has {name}={:?}{}",
                        wanted[0],
                        did_you_mean(&wanted[0], values.into_iter().filter(|own| !own.is_empty()))
                    )
                }
                _ => format!("none meets the condition on {name}"),
            })
        })
    }
}

impl Matcher {
    fn accepts(&self, value: &str) -> bool {
        let found = match &self.test {
            Test::OneOf(values) => values.iter().any(|wanted| wanted == value),
            Test::Matches(pattern) => pattern.is_match(value),
        };
        found != self.negated
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser { rest: text, room: MAX_MATCHING_BYTES };
        parser.selector().map_err(|problem| {
            let position = text[..text.len() - parser.rest.len()].chars().count() + 1;
            format!(r#"bad selector at character {position}: {problem}; write it like {{comm="nginx", pod=~"web-.*"}}"#)
        })
    }
}

struct Parser<'a> {
    rest: &'a str,
    /// The memory that is left for regular expressions.
    room: usize,
}

impl<'a> Parser<'a> {
    fn selector(&mut self) -> Result<Selector, String> {
        if self.rest.len() > MAX_TEXT_BYTES {
            return Err(format!("it is longer than {} KiB", MAX_TEXT_BYTES >> 10));
        }
        let mut selector = Selector::default();
        let name = self.word();
        if !name.is_empty() {
            selector.require("__name__", vec![name.to_owned()]);
        }
        if self.take("{") {
            while !self.take("}") {
                if selector.0.len() == MAX_MATCHERS {
                    return Err(format!("more than {MAX_MATCHERS} conditions"));
                }
                selector.0.push(self.matcher()?);
                if !self.take(",") && !self.rest.starts_with('}') {
                    return Err("expected a comma or }".into());
                }
            }
        }
        if self.rest.trim_start().is_empty() { Ok(selector) } else { Err("unexpected text".into()) }
    }

    fn matcher(&mut self) -> Result<Matcher, String> {
        let name = match self.word() {
            "" => self.string("a label's name")?,
            word => word.to_owned(),
        };
        let operator = ["=~", "!~", "!=", "="].into_iter().find(|operator| self.take(operator));
        let operator = operator.ok_or("expected =, !=, =~ or !~")?;
        let value = self.string("a value in quotes")?;
        let test = if operator.ends_with('~') {
            Test::Matches(anchored(&value, &mut self.room)?)
        } else {
            Test::OneOf(vec![value])
        };
        Ok(Matcher { name, test, negated: operator.starts_with('!') })
    }

    /// Skips white space, and then `token` if it comes next.
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "_.:".contains(c));
        &text[..text.len() - self.rest.len()]
    }

    fn character(&mut self) -> Result<char, String> {
        let next = self.rest.chars().next().ok_or("the closing quote is missing")?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    fn string(&mut self, expected: &str) -> Result<String, String> {
        let quote = ["\"", "'", "`"].into_iter().find(|quote| self.take(quote));
        let quote = quote.ok_or_else(|| format!("expected {expected}"))?;
        let mut value = String::new();
        loop {
            match self.character()? {
                next if quote.starts_with(next) => return Ok(value),
                '\\' if quote != "`" => value.push(self.escape()?),
                next => value.push(next),
            }
        }
    }

    fn escape(&mut self) -> Result<char, String> {
        let digits = match self.character()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            same @ ('\\' | '"' | '\'') => return Ok(same),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(r"unknown escape (a backslash is written \\)".into()),
        };
        let hex = self.rest.get(..digits).filter(|hex| hex.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let character = hex.and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        let character =
            character.ok_or_else(|| format!("expected a character's {digits} hexadecimal digits"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }
}

/// A pattern that must match a whole value. What matching with it takes is taken off `room`.
fn anchored(pattern: &str, room: &mut usize) -> Result<Regex, String> {
    let compile = |pattern: &str| {
        let built = RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).dot_matches_new_line(true).build();
        built.map_err(|error| format!("bad regular expression: {error}"))
    };
    // Alone first, or `a)|(b` would escape the anchors.
    compile(pattern)?;
    let gauge = Gauge::start();
    let regex = compile(&format!("^(?:{pattern})$"))?;
    // While it matches, regex-lite keeps the place of every group for each of its states.
    let left = room.checked_sub(gauge.bytes() * (regex.captures_len() + 1));
    *room =
        left.ok_or("the regular expressions would take over 2 MiB; write groups as (?:...), or use fewer")?;
    Ok(regex)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::model::Labels;

    fn selects(selector: &str, labels: &Labels) -> bool {
        selector.parse::<Selector>().unwrap().matches(|name| labels.get(name))
    }

    #[test]
    fn selectors_mean_what_they_do_in_promql() {
        let labels = Labels::from([("comm", "nginx"), ("pod", "web-1"), ("__name__", "slow")]);
        let matching =
            ["", "{}", "slow{}", r#"{ comm = 'nginx', pod=~`web-\d`, }"#, r#"{unit="","pod"!=""}"#];
        for selector in
            matching.into_iter().chain([r#"{unit=~".*",comm!~"gin"}"#, r#"{comm="\x6egin\u0078"}"#])
        {
            assert!(selects(selector, &labels), "{selector}");
        }
        for selector in ["drops", r#"{comm=~"ngin|x"}"#, r#"{unit=~".+"}"#, r#"{comm="nginx",pod!="web-1"}"#]
        {
            assert!(!selects(selector, &labels), "{selector}");
        }
    }

    #[test]
    fn a_bad_selector_is_refused_with_the_place_and_the_cause() {
        for (selector, problem) in [
            ("{comm=nginx}", "character 7: expected a value in quotes"),
            (r#"{comm="a" pod="b"}"#, "character 11: expected a comma"),
            (r#"{comm="a}"#, "closing quote"),
            (r#"{comm=~"a)|(b"}"#, "bad regular expression"),
            (r#"{comm=~"(a{999}){999}"}"#, "bad regular expression"),
            ("{} or {}", "unexpected text"),
        ] {
            let error = selector.parse::<Selector>().unwrap_err();
            assert!(error.contains(problem), "{selector}: {error}");
        }
    }

    #[test]
    fn a_selector_is_matched_in_little_memory_or_refused() {
        let selector = |group: &str, count| format!(r#"{{comm=~"{}"}}"#, vec![group; count].join("|"));
        let many = format!("{{{}}}", [r#"comm=~"(?:.?){2000}""#; 64].join(","));
        let texts = [
            selector("(a)", 30),
            selector("(?:pod-1234)", 400),
            selector("(a)", 300),
            selector("(a)", 2000),
            many,
        ];
        let is_accepted = texts.map(|text| {
            let gauge = Gauge::start();
            let selector =
                text.parse::<Selector>().inspect(|selector| assert!(!selector.matches(|_| "none")));
            assert!(gauge.bytes() < 3 << 20, "{} bytes", gauge.bytes());
            selector
                .inspect_err(|error| {
                    assert!(error.contains("2 MiB") || error.contains("size limit"), "{error}")
                })
                .is_ok()
        });
        assert_eq!(is_accepted, [true, true, false, false, false]);
    }

    // PROPTEST_CASES=5000000 makes these a fuzz run.
    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9947), ..ProptestConfig::default() })]

        #[test]
        fn any_value_quoted_as_json_selects_itself_alone(name in "[a-z_]{1,8}", value in "[^\\x08\\x0c]{1,24}") {
            let selector = format!("{{{name}={}}}", serde_json::json!(value));
            prop_assert!(selects(&selector, &Labels::new().with(&name, value.clone())));
            prop_assert!(!selects(&selector, &Labels::new().with(&name, value + "x")));
        }

        #[test]
        fn no_text_makes_the_parser_panic(text in r#"\{?(a=~?"|[{}=!~,"'`\\ xuU0-9a-f()|*+?\[\]^$é]|.){0,24}("\})?"#) {
            match text.parse::<Selector>() {
                Ok(selector) => drop(selector.matches(|_| &text)),
                Err(error) => prop_assert!(error.starts_with("bad selector at character")),
            }
        }
    }
}
