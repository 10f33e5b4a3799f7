//! What protobuf's JSON does otherwise than serde.

use serde::{Deserialize, Deserializer};
use serde_with::{As, DefaultOnNull, DisplayFromStr, PickFirst, Same};

/// A 64-bit integer is written as a string. Any number is read from a string or a number.
pub type Long = As<DefaultOnNull<PickFirst<(DisplayFromStr, Same)>>>;
pub type Longs = As<Vec<DisplayFromStr>>;

/// An enum's value, from its number or its place in `names`, which lack the `prefix`; -1 if it is not there.
pub fn enumerated<'de, D: Deserializer<'de>>(
    input: D,
    prefix: &str,
    names: &[&str],
) -> Result<i32, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Number(Option<i32>),
        Name(String),
    }
    Ok(match Written::deserialize(input)? {
        Written::Number(number) => number.unwrap_or(0),
        Written::Name(name) => names
            .iter()
            .position(|own| name.strip_prefix(prefix) == Some(own))
            .map_or(-1, |place| place as i32),
    })
}
