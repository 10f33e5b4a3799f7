//! Values as people write them. Each parses from a flag's text too.

use std::{
    borrow::Cow,
    fmt,
    net::{Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    str::FromStr,
    time::Duration,
};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

use super::Invalid;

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

/// An address to listen on: `127.0.0.1:9947`, `localhost:9947`, or `:9947` for every IPv4 address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

const SECOND: u64 = 1_000_000_000;
/// Nanoseconds in each unit, the longest first.
const TIME_UNITS: [(&str, u64); 9] = [
    ("y", 365 * 86_400 * SECOND),
    ("w", 7 * 86_400 * SECOND),
    ("d", 86_400 * SECOND),
    ("h", 3600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1000),
    ("ns", 1),
];
const SIZE_UNITS: [(&str, u64); 5] =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

impl Span {
    /// A whole number of seconds.
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

/// Refuses a value outside its range.
pub(super) fn within<T: PartialOrd + fmt::Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Invalid::at(key, format!("{value} is out of range; write a value from {least} to {most}")))
}

/// Splits `1m30s` into 1, `m` and `30s`.
fn number_and_unit(text: &str) -> Option<(f64, &str, &str)> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (number, rest) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
    Some((number.parse().ok()?, unit.trim(), rest))
}

/// The start of a value, to repeat in an error.
fn quoted(text: &str) -> String {
    if text.chars().count() > 40 { "this".to_owned() } else { format!("{text:?}") }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shown = quoted(text);
        let bad =
            || format!("{shown} is not a duration; write a number and a unit, such as 500us, 10s or 1m30s");
        let (mut rest, mut nanoseconds, mut units) = (text.trim(), 0.0, TIME_UNITS.iter());
        if rest == "0" {
            return Ok(Self(Duration::ZERO));
        }
        loop {
            let (number, unit, after) = number_and_unit(rest).ok_or_else(bad)?;
            let unit = match unit {
                "" => return Err(format!("{shown} lacks a unit; write {number}ms, {number}s or {number}m")),
                "M" => {
                    return Err(format!("{shown} could mean minutes or months; write {number}m for minutes"));
                }
                "µs" | "μs" => "us",
                unit => unit,
            };
            // As in Prometheus, units go from the longest to the shortest, each at most once.
            nanoseconds += number * units.find(|(name, _)| *name == unit).ok_or_else(bad)?.1 as f64;
            rest = after;
            if nanoseconds >= i64::MAX as f64 {
                return Err(format!("{shown} is too long; write a shorter duration"));
            } else if rest.is_empty() {
                return Ok(Self(Duration::from_nanos(nanoseconds.round() as u64)));
            }
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.as_nanos();
        if rest == 0 {
            return out.write_str("0s");
        }
        for (name, length) in TIME_UNITS.map(|(name, length)| (name, u128::from(length))) {
            if rest >= length {
                write!(out, "{}{name}", rest / length)?;
                rest %= length;
            }
        }
        Ok(())
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shown = quoted(text);
        let bad = || format!("{shown} is not a size; write it as 64KiB or 128MiB");
        let Some((number, unit, "")) = number_and_unit(text.trim()) else { return Err(bad()) };
        // Kubernetes writes `Mi`; a bare number is of bytes.
        let prefix = unit.trim_end_matches(['B', 'b']);
        let named = |prefix: &str| {
            SIZE_UNITS.into_iter().find(|(name, _)| name.trim_end_matches('B').eq_ignore_ascii_case(prefix))
        };
        match (named(prefix), named(&format!("{prefix}i"))) {
            (Some((_, bytes)), _) => Ok(Self((number * bytes as f64) as u64)),
            (_, Some((name, _))) => {
                Err(format!("{shown} could count in 1000s or in 1024s; write {number}{name}"))
            }
            _ => Err(bad()),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole =
            SIZE_UNITS.into_iter().find(|&(_, bytes)| self.0 >= bytes && self.0.is_multiple_of(bytes));
        let (name, bytes) = whole.unwrap_or(("B", 1));
        write!(out, "{}{name}", self.0 / bytes)
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (shown, text) = (quoted(text), text.trim().to_lowercase());
        match number_and_unit(&text) {
            // A tool that follows YAML 1.1 rewrites `off` as `false`.
            _ if text == "off" || text == "false" => Ok(Self(None)),
            Some((number, "%", "")) if number > 0.0 && number <= 100.0 => Ok(Self(Some(number / 100.0))),
            Some((_, "%", "")) => {
                Err(format!("{shown} is out of range; write above 0% and up to 100%, or off"))
            }
            Some((_, "" | "m", "")) => Err(format!(
                "{shown} could be a fraction, a percentage or a number of cores; write a percentage such as 5%, or off"
            )),
            _ => Err(format!("{shown} is not a share; write a percentage such as 5%, or off")),
        }
    }
}

impl<const MIN: u32, const MAX: u32> FromStr for Count<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fix = format!("write a whole number from {MIN} to {MAX}");
        match text.trim().replace('_', "").parse::<i128>() {
            Ok(number) if (MIN.into()..=MAX.into()).contains(&number) => Ok(Self(number as u32)),
            Ok(number) => Err(format!("{number} is out of range; {fix}")),
            Err(_) if text.is_empty() => Err(format!("found nothing; {fix}")),
            Err(_) => Err(format!("{} is not a whole number; {fix}, in digits only", quoted(text))),
        }
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (shown, text) = (quoted(text), text.trim());
        if let Ok(port) = text.parse::<u16>() {
            return Err(format!(
                "a port alone does not say who may connect; write localhost:{port}, or :{port} for everybody"
            ));
        }
        let bad = || {
            format!("{shown} is not an IP address and a port; write 127.0.0.1:9947, \"[::1]:9947\" or :9947")
        };
        let (host, port) = text.rsplit_once(':').ok_or_else(bad)?;
        if port.parse::<u64>().is_ok_and(|port| port > u16::MAX.into()) {
            return Err(format!("port {port} is out of range; write one up to 65535"));
        }
        let address = match host {
            "" => format!("{}:{port}", Ipv4Addr::UNSPECIFIED),
            _ if host.eq_ignore_ascii_case("localhost") => format!("{}:{port}", Ipv4Addr::LOCALHOST),
            _ => text.to_owned(),
        };
        address.parse().map(Self).map_err(|_| bad())
    }
}

/// Takes any scalar as text. It holds what is expected, for the error.
struct Scalar(&'static str);

impl de::Visitor<'_> for Scalar {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.0)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_bool<E>(self, truth: bool) -> Result<String, E> {
        Ok(truth.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    // The point is kept: `10.000` may be ten thousand.
    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(format!("{number:?}"))
    }
}

macro_rules! from_text {
    ($name:ty $(, $parameter:ident)*; $expected:literal; $schema:tt) => {
        impl<'de $(, const $parameter: u32)*> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any(Scalar($expected))?.parse().map_err(de::Error::custom)
            }
        }

        impl<$(const $parameter: u32),*> JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

from_text!(Span; "a duration such as 10s";
    {"type": "string", "pattern": "^(0|([0-9.]+ ?(y|w|d|h|m|s|ms|us|µs|ns) ?)+)$"});
from_text!(Size; "a size such as 64KiB";
    {"type": ["string", "integer"], "pattern": "^[0-9.]+ ?([KMGT]i)?B?$"});
from_text!(Share; "a percentage such as 5%, or off";
    {"type": ["string", "boolean"], "pattern": "^([0-9.]+ ?%|off)$"});
from_text!(Count<MIN, MAX>, MIN, MAX; "a whole number";
    {"type": ["integer", "string"], "pattern": "^[0-9_]+$", "minimum": MIN, "maximum": MAX});
from_text!(Listen; "an address such as 127.0.0.1:9947"; {"type": "string", "pattern": ":[0-9]+$"});
