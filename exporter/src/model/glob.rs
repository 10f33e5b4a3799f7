//! Globs as ftrace has them: `*`, `?`, `[a-z]`, `[!a-z]`, and `\` before a special character.

use pilotlight_bpf::events;

/// The most items, `*` aside, of a glob that runs in the kernel.
pub const MAX_ITEMS: usize = 63;

/// A parsed glob. As in the kernel, any text is one: a `[` that is not closed stands for itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(Vec<Item>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Item {
    Star,
    /// One byte that lies in one of the ranges; or, if `negated`, in none.
    Byte {
        ranges: Vec<(u8, u8)>,
        negated: bool,
    },
}

impl Item {
    fn exactly(byte: u8) -> Self {
        Self::Byte { ranges: vec![(byte, byte)], negated: false }
    }

    fn accepts(&self, byte: u8) -> bool {
        match self {
            Self::Star => false,
            Self::Byte { ranges, negated } => {
                ranges.iter().any(|&(low, high)| (low..=high).contains(&byte)) != *negated
            }
        }
    }
}

/// The class that starts after a `[`, and what follows it.
fn class(text: &[u8]) -> Option<(Item, &[u8])> {
    let negated = text.first() == Some(&b'!');
    let mut rest = &text[usize::from(negated)..];
    let mut ranges = Vec::new();
    loop {
        let range;
        (range, rest) = match rest {
            [b']', after @ ..] if !ranges.is_empty() => return Some((Item::Byte { ranges, negated }, after)),
            [low, b'-', high, after @ ..] if *high != b']' => ((*low, *high), after),
            [byte, after @ ..] => ((*byte, *byte), after),
            [] => return None,
        };
        ranges.push(range);
    }
}

impl Glob {
    /// Parses a glob.
    pub fn parse(text: &str) -> Self {
        let (mut items, mut rest) = (Vec::new(), text.as_bytes());
        loop {
            let item;
            (item, rest) = match rest {
                [] => return Self(items),
                [b'*', after @ ..] => (Item::Star, after),
                [b'?', after @ ..] => (Item::Byte { ranges: Vec::new(), negated: true }, after),
                [b'[', after @ ..] => class(after).unwrap_or((Item::exactly(b'['), after)),
                [b'\\', byte, after @ ..] | [byte, after @ ..] => (Item::exactly(*byte), after),
            };
            items.push(item);
        }
    }

    /// The glob that matches this text alone.
    pub fn literal(text: &str) -> Self {
        Self(text.bytes().map(Item::exactly).collect())
    }

    /// Whether the whole text matches.
    pub fn matches(&self, text: &str) -> bool {
        let text = text.as_bytes();
        let (mut item, mut at, mut last_star) = (0, 0, None);
        while at < text.len() {
            match (self.0.get(item), last_star) {
                (Some(Item::Star), _) => (item, last_star) = (item + 1, Some((item + 1, at))),
                (Some(next), _) if next.accepts(text[at]) => (item, at) = (item + 1, at + 1),
                (_, Some((after, from))) => {
                    (item, at, last_star) = (after, from + 1, Some((after, from + 1)))
                }
                (_, None) => return false,
            }
        }
        self.0[item..].iter().all(|item| *item == Item::Star)
    }

    /// The form that runs in the kernel; `None` if there are more than [`MAX_ITEMS`] items.
    pub fn automaton(&self) -> Option<events::Glob> {
        let mut automaton = events::Glob { advance: [0; 256], stay: 0, accept: 1 };
        for item in &self.0 {
            let state = automaton.accept;
            if *item == Item::Star {
                automaton.stay |= state;
                continue;
            }
            automaton.accept = state.checked_mul(2)?;
            for byte in (0..=u8::MAX).filter(|&byte| item.accepts(byte)) {
                automaton.advance[usize::from(byte)] |= state;
            }
        }
        Some(automaton)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn globs_match_as_the_kernels_do() {
        let cases = [
            ("*sh", "bash", true),
            ("sh*", "bash", false),
            ("ba*sh", "bash", true),
            ("*ab*cd*", "abacd", true),
            ("b?sh", "bsh", false),
            ("[a-c]x", "bx", true),
            ("[!a-c]x", "bx", false),
            ("[]a]", "]", true),
            ("[a-]", "-", true),
            ("[ab", "[ab", true),
            ("a\\*", "a*", true),
            ("a\\*", "ab", false),
            ("", "", true),
        ];
        for (glob, text, expected) in cases {
            assert_eq!(Glob::parse(glob).matches(text), expected, "{glob} on {text}");
        }
    }

    #[test]
    fn the_automaton_holds_exactly_its_stated_length() {
        assert!(Glob::literal(&"a".repeat(MAX_ITEMS)).automaton().is_some());
        assert!(Glob::literal(&"a".repeat(MAX_ITEMS + 1)).automaton().is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn the_automaton_agrees_with_backtracking(glob in r"[ab*?\[\]!\\-]{0,7}", text in "[ab]{0,6}") {
            let glob = Glob::parse(&glob);
            let automaton = glob.automaton().unwrap();
            let step = |state: u64, byte| (state & automaton.advance[usize::from(byte)]) << 1 | state & automaton.stay;
            prop_assert_eq!(text.bytes().fold(1, step) & automaton.accept != 0, glob.matches(&text));
        }
    }
}
