//! What a histogram is split by, and what a span is joined by.

use std::{fmt, str::FromStr};

use pilotlight_bpf::probe::MAX_POINTERS;
use serde::Deserialize;

/// What a histogram is split by.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Key {
    Cpu,
    Comm,
    Pod,
    Value(Operand),
}

/// An argument, a result, or a tracepoint's field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Its name, then those of the fields that lead from it.
    pub path: Vec<String>,
    pub cast: Option<Cast>,
}

/// A type, written after a colon as in ftrace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cast {
    /// Each of this many bits.
    Unsigned(u32),
    Signed(u32),
    Hexadecimal(u32),
    /// A pointer to text.
    Text,
    /// A pointer of which only this counts: whether it is null, an error, or neither.
    Pointer,
}

/// A value that both points of a span have: `dev`, or `arg0=arg2` if they call it differently.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Join {
    pub from: Operand,
    pub to: Operand,
}

impl Key {
    /// What tells it from the other keys of a probe.
    pub(super) fn label(&self) -> String {
        match self {
            Self::Cpu => "cpu".into(),
            Self::Comm => "comm".into(),
            Self::Pod => "pod".into(),
            Self::Value(operand) if operand.is_word() => operand.name(),
            Self::Value(operand) => format!("arg_{}", operand.name()),
        }
    }
}

impl Operand {
    /// The `N` of `argN`.
    pub fn position(&self) -> Option<usize> {
        self.path[0]
            .strip_prefix("arg")
            .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?
            .parse()
            .ok()
    }

    pub fn is_result(&self) -> bool {
        self.path[0] == "retval"
    }

    /// Whether it is `retval` or `argN` alone, which need no types to be known.
    pub fn is_word(&self) -> bool {
        self.path.len() == 1 && (self.is_result() || self.position().is_some())
    }

    /// Its names as a part of a label.
    pub fn name(&self) -> String {
        self.path.join("_")
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.path.join("->"))
    }
}

impl FromStr for Cast {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bits =
            text.get(1..).and_then(|bits| bits.parse().ok()).filter(|bits| [8, 16, 32, 64].contains(bits));
        match (text, text.bytes().next().zip(bits)) {
            ("string" | "ustring", _) => Ok(Self::Text),
            ("ptr", _) => Ok(Self::Pointer),
            (_, Some((b'u', bits))) => Ok(Self::Unsigned(bits)),
            (_, Some((b's' | b'i', bits))) => Ok(Self::Signed(bits)),
            (_, Some((b'x', bits))) => Ok(Self::Hexadecimal(bits)),
            _ => Err(format!("{text:?} is no type; write u8 to u64, s8 to s64, x8 to x64, string or ptr")),
        }
    }
}

impl FromStr for Operand {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (names, cast) =
            text.split_once(':').map_or((text, None), |(names, cast)| (names, Some(cast.trim())));
        let names = names.trim().trim_start_matches('$').replace("->", ".");
        let path: Vec<String> = names.split('.').map(|name| name.trim().to_owned()).collect();
        let is_name =
            |name: &String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if path.len() > MAX_POINTERS {
            Err(format!("{text:?} is too long; use at most {MAX_POINTERS} names"))
        } else if path.iter().all(is_name) {
            Ok(Self { path, cast: cast.map(str::parse).transpose()? })
        } else {
            Err(format!(
                "cannot split by {text:?}; write cpu, comm, pod, retval, or an argument such as arg0 or file->f_mode"
            ))
        }
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "cpu" => Ok(Self::Cpu),
            "comm" => Ok(Self::Comm),
            "pod" => Ok(Self::Pod),
            _ => text.parse().map(Self::Value),
        }
    }
}

impl FromStr for Join {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (from, to) = text.split_once('=').unwrap_or((text, text));
        let operand = |text: &str| {
            text.parse().map_err(|problem: String| {
                problem.replace("split by", "join by").replace("cpu, comm, pod, retval", "a field")
            })
        };
        Ok(Self { from: operand(from)?, to: operand(to)? })
    }
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl TryFrom<String> for Join {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
