//! Hands the tree to serde. The type that is asked for decides how a scalar is read, so `"19"` is a
//! number where one is wanted and `1.10` keeps its spelling where text is.

use std::{rc::Rc, slice};

use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};
use serde_yaml::Value;

use super::{
    error::Error,
    tree::{Entry, Kind, Node, child_path},
};

/// Reads a whole document.
pub fn from_tree<T: DeserializeOwned>(root: &Rc<Node>) -> Result<T, Error> {
    T::deserialize(Reader { node: root, path: "" }).map_err(|error| error.at(root.line, ""))
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Rc<Node>,
    path: &'a str,
}

/// What a scalar means when it is not quoted. Only one short word can be more than text.
fn resolve(text: &str) -> Option<Value> {
    let is_word = text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    is_word.then(|| serde_yaml::from_str(text).ok()).flatten()
}

fn visit_number<'de, V: Visitor<'de>>(number: &serde_yaml::Number, visitor: V) -> Result<V::Value, Error> {
    match (number.as_u64(), number.as_i64()) {
        (Some(whole), _) => visitor.visit_u64(whole),
        (_, Some(negative)) => visitor.visit_i64(negative),
        _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
    }
}

impl<'a> Reader<'a> {
    fn text(self, wanted: &str) -> Result<&'a str, Error> {
        match &self.node.kind {
            _ if self.node.is_null() => Ok(""),
            Kind::Scalar { text, .. } => Ok(text),
            Kind::List(_) => Err(Error::new(format!("found a list; write {wanted}"))),
            Kind::Map(_) => Err(Error::new(format!(
                "found keys and values; write {wanted}, in quotes if it holds a colon or braces"
            ))),
        }
    }

    fn entries(self) -> Result<&'a [Entry], Error> {
        match &self.node.kind {
            Kind::Map(entries) => Ok(entries),
            Kind::Scalar { text, .. } if text.is_empty() || self.node.is_null() => Ok(&[]),
            Kind::List(items) if items.is_empty() => Ok(&[]),
            Kind::List(_) => Err(Error::new("found a list; write `key: value` lines without dashes")),
            Kind::Scalar { .. } => Err(Error::new(
                "found a single value; write `key: value` lines, with a space after each colon",
            )),
        }
    }

    fn visit_entries<'de, V: Visitor<'de>>(
        self,
        keep: impl Fn(&Entry) -> bool,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let rest = self.entries()?.iter().filter(|entry| keep(entry));
        visitor.visit_map(Entries { rest, current: None, path: self.path })
    }
}

macro_rules! numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match resolve(self.text("a number")?.trim()) {
                Some(Value::Number(number)) => visit_number(&number, visitor),
                _ => Err(Error::new("this is not a number; write digits only")),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.node.kind {
            _ if self.node.is_null() => visitor.visit_unit(),
            Kind::Scalar { text, plain } => match plain.then(|| resolve(text)).flatten() {
                Some(Value::Bool(truth)) => visitor.visit_bool(truth),
                Some(Value::Number(number)) => visit_number(&number, visitor),
                _ => visitor.visit_str(text),
            },
            Kind::List(_) => self.deserialize_seq(visitor),
            Kind::Map(_) => self.visit_entries(|entry| !entry.value.is_null(), visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.text("true or false")?.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "y" | "1" => visitor.visit_bool(true),
            "false" | "no" | "off" | "n" | "0" => visitor.visit_bool(false),
            _ => Err(Error::new("this is a switch; write true or false")),
        }
    }

    numbers!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32);
    numbers!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_f64);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = self.text("one value")?;
        if text.starts_with(['“', '‘', '„']) {
            return Err(Error::new("the value is in typographic quotes, which YAML keeps; write \" instead"));
        }
        visitor.visit_str(text)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = match &self.node.kind {
            Kind::List(items) => items.as_slice(),
            _ if self.entries().is_ok_and(<[Entry]>::is_empty) => &[],
            Kind::Map(_) => return Err(Error::new("this is a list; start each of its items with `- `")),
            Kind::Scalar { text, plain: true } if text.contains([',', ' ']) || text.starts_with('-') => {
                return Err(Error::new("this could be one value or several; write a list, as in [a, b]"));
            }
            Kind::Scalar { .. } => slice::from_ref(self.node),
        };
        visitor.visit_seq(Items { rest: items.iter().enumerate(), path: self.path })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_entries(|_| true, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let takes_default = |entry: &Entry| entry.value.is_null() && fields.contains(&&*entry.key);
        let holds_anchors = |entry: &Entry| self.path.is_empty() && entry.key.starts_with("x-");
        self.visit_entries(|entry| !takes_default(entry) && !holds_anchors(entry), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let text = self.text(&format!("one of {}", variants.join(", ")))?.trim();
        let variant = variants.iter().copied().find(|variant| variant.eq_ignore_ascii_case(text));
        visitor.visit_enum(variant.unwrap_or(text).into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items<'a> {
    rest: std::iter::Enumerate<slice::Iter<'a, Rc<Node>>>,
    path: &'a str,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((index, node)) = self.rest.next() else { return Ok(None) };
        let path = &format!("{}[{index}]", self.path);
        seed.deserialize(Reader { node, path }).map(Some).map_err(|error| error.at(node.line, path))
    }
}

struct Entries<'a, I> {
    rest: I,
    current: Option<&'a Entry>,
    path: &'a str,
}

impl<'de, 'a, I: Iterator<Item = &'a Entry>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.current = self.rest.next();
        let Some(entry) = self.current else { return Ok(None) };
        let key = seed.deserialize((*entry.key).into_deserializer());
        key.map(Some).map_err(|error: Error| error.at(entry.line, &child_path(self.path, &entry.key)))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let entry = self.current.take().expect("serde asks for a key before its value");
        let path = &child_path(self.path, &entry.key);
        seed.deserialize(Reader { node: &entry.value, path }).map_err(|error| error.at(entry.line, path))
    }
}
