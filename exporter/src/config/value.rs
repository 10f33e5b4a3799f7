//! Values as people write them. Each parses from a flag's text too.

use std::{borrow::Cow, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

/// A duration as Prometheus spells it: `90s`, `1m30s`, `250us`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

/// A number of bytes: `64KiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// A share from 0 to 1, written `5%`; `None` for `off`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share(pub Option<f64>);

/// A whole number from `MIN` to `MAX`, quoted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count<const MIN: u32, const MAX: u32>(pub u32);

impl Span {
    /// A whole number of seconds.
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

fn number_and_unit(text: &str) -> Option<(f64, &str, &str)> {
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (unit, rest) = rest.split_at(rest.find(|c: char| c.is_ascii_digit()).unwrap_or(rest.len()));
    Some((number.parse().ok()?, unit.trim(), rest))
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad =
            || format!("{text:?} is not a duration; write a number and a unit, such as 500us, 10s or 1m30s");
        let (mut rest, mut total) = (text.trim(), 0.0);
        loop {
            let (number, unit, after) = number_and_unit(rest).ok_or_else(bad)?;
            total += number
                * match unit {
                    "ns" => 1.0,
                    "us" | "µs" => 1e3,
                    "ms" => 1e6,
                    "s" => 1e9,
                    "m" => 60e9,
                    "h" => 3600e9,
                    "d" => 86400e9,
                    _ => return Err(bad()),
                };
            rest = after;
            if rest.is_empty() {
                return Ok(Self(Duration::from_nanos(total.round() as u64)));
            }
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match number_and_unit(text.trim()) {
            Some((number, "KiB", "")) => Ok(Self((number * 1024.0) as u64)),
            Some((number, "MiB", "")) => Ok(Self((number * 1048576.0) as u64)),
            _ => Err(format!("{text:?} is not a size; write it as 64KiB or 128MiB")),
        }
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match number_and_unit(text.trim()) {
            _ if text == "off" => Ok(Self(None)),
            Some((number, "%", "")) if number > 0.0 && number <= 100.0 => Ok(Self(Some(number / 100.0))),
            _ => Err(format!("{text:?} is not a share; write a percentage such as 5%, or off")),
        }
    }
}

impl<const MIN: u32, const MAX: u32> FromStr for Count<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|number| (MIN..=MAX).contains(number));
        number
            .map(Self)
            .ok_or_else(|| format!("{text} is out of range; write a whole number from {MIN} to {MAX}"))
    }
}

macro_rules! from_text {
    ($name:ty $(, $parameter:ident)*) => {
        impl<'de $(, const $parameter: u32)*> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(de::Error::custom)
            }
        }

        impl<$(const $parameter: u32),*> JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": ["string", "integer"]})
            }
        }
    };
}

from_text!(Span);
from_text!(Size);
from_text!(Share);
from_text!(Count<MIN, MAX>, MIN, MAX);
