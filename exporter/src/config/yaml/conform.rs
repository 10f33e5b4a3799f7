//! Turns what people write into what the types expect: `yes` for `true`, one value for a list, no
//! value for the default. The schema says what each key expects, so a new key needs no code here.
//! Mistakes of shape are worded here too, since serde's own words repeat values and name no fix.

use std::slice;

use serde_json::Value as Schema;
use serde_yaml::{Mapping, Value};

use super::document::{Document, Entry, Kind, Node};
use crate::{
    config::{Invalid, schema},
    model::text::did_you_mean,
};

/// How many single values are checked for quotes. Each check takes a pass over the file.
const QUOTE_CHECKS: usize = 16;

pub fn to_schema(document: &Document, root: &Schema) -> Result<Value, Invalid> {
    Walk { document, root, quote_checks: 0 }.value(&document.root, root, "")
}

struct Walk<'a> {
    document: &'a Document,
    root: &'a Schema,
    quote_checks: usize,
}

impl<'a> Walk<'a> {
    fn value(&mut self, node: &Node, schema: &'a Schema, path: &str) -> Result<Value, Invalid> {
        let schema = schema::resolve(self.root, schema);
        let takes = |kind| schema::takes(schema, kind);
        let (is_list, is_map) = (takes("array"), takes("object"));
        let problem = match &node.kind {
            Kind::Map(entries) if is_map => return self.section(entries, schema, path),
            // Where one value stands for a list, the list's items may be lists too.
            Kind::List(items) if is_list && takes("string") => return self.list(items, schema, path),
            Kind::List(items) if is_list => return self.list(items, &schema["items"], path),
            _ if !(is_list || is_map) || takes("string") => {
                return scalar(node, schema).map_err(|problem| Invalid::at(path, problem));
            }
            _ if is_empty(node) && is_list => return self.list(&[], schema, path),
            _ if is_empty(node) => return self.section(&[], schema, path),
            Kind::Map(_) => "this is a list; start each of its items with `- `",
            Kind::List(_) => "found a list; write `key: value` lines without dashes",
            _ if is_map => "found a single value; write `key: value` lines, with a space after each colon",
            Kind::Scalar { text, .. } if self.may_be_several(node, text) => {
                "this could be one value or several; write a list, as in [a, b]"
            }
            Kind::Scalar { .. } => return self.list(slice::from_ref(node), &schema["items"], path),
        };
        Err(Invalid::at(path, problem))
    }

    fn may_be_several(&mut self, node: &Node, text: &str) -> bool {
        let has_parts = text.contains([',', ' ']) || text.starts_with('-');
        self.quote_checks += usize::from(has_parts);
        has_parts && self.quote_checks <= QUOTE_CHECKS && !self.document.is_quoted(node)
    }

    fn list(&mut self, items: &[Node], schema: &'a Schema, path: &str) -> Result<Value, Invalid> {
        let item = |(index, item)| self.value(item, schema, &format!("{path}[{index}]"));
        items.iter().enumerate().map(item).collect::<Result<_, _>>().map(Value::Sequence)
    }

    fn section(&mut self, entries: &[Entry], schema: &'a Schema, path: &str) -> Result<Value, Invalid> {
        let mut section = Mapping::new();
        for Entry { key, value, .. } in entries {
            let inner = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
            let expected = match (schema["properties"].get(key), &schema["additionalProperties"]) {
                (Some(_), _) if value.is_null() => continue,
                (Some(own), _) | (None, own @ Schema::Object(_)) => own,
                _ if path.is_empty() && key.starts_with("x-") => continue,
                // The long form of a probe has always passed over any key without a value.
                _ if value.is_null() && schema::takes(schema, "string") => continue,
                _ => return Err(Invalid::at(inner, unknown_key(key, schema))),
            };
            section.insert(key.as_str().into(), self.value(value, expected, &inner)?);
        }
        let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Schema::as_str);
        match required.find(|key| !section.contains_key(key)) {
            Some(key) => Err(Invalid::at(path, format!("the key {key} is missing; add it"))),
            None => Ok(section.into()),
        }
    }
}

fn is_empty(node: &Node) -> bool {
    match &node.kind {
        Kind::Scalar { text, .. } => text.is_empty() || node.is_null(),
        Kind::List(items) => items.is_empty(),
        Kind::Map(entries) => entries.is_empty(),
    }
}

fn scalar(node: &Node, schema: &Schema) -> Result<Value, String> {
    let (text, is_text) = match &node.kind {
        _ if node.is_null() => ("", true),
        Kind::Scalar { text, is_text } => (text.as_str(), *is_text),
        Kind::List(_) => return Err("found a list; write one value".into()),
        Kind::Map(_) => {
            return Err(
                "found keys and values; write one value, in quotes if it holds a colon or braces".into()
            );
        }
    };
    let words = schema::words(schema);
    if !words.is_empty() {
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(text.trim()));
        let unknown =
            || format!("unknown value; write one of {}{}", words.join(", "), did_you_mean(text, &words));
        word.map(|&word| word.into()).ok_or_else(unknown)
    } else if !schema::takes(schema, "string") && schema::takes(schema, "boolean") {
        match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "y" | "1" => Ok(true.into()),
            "false" | "no" | "off" | "n" | "0" => Ok(false.into()),
            _ => Err("this is a switch; write true or false".into()),
        }
    } else if text.starts_with(['“', '‘', '„']) {
        Err("the value is in typographic quotes, which YAML keeps; write \" instead".into())
    } else if is_text {
        Ok(text.into())
    } else if schema::takes(schema, "object") || schema::takes(schema, "array") {
        Err("found a number or a switch; write a name".into())
    } else if schema::takes(schema, "string") && schema.get("pattern").is_none() {
        Ok(text.into())
    } else {
        // A number past 64 bits stays text, which its type then refuses in its own words.
        Ok(serde_yaml::from_str(text).unwrap_or_else(|_| text.into()))
    }
}

fn unknown_key(key: &str, section: &Schema) -> String {
    let known: Vec<_> =
        section["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str()).collect();
    let (near, homes) = (did_you_mean(&key.to_lowercase(), &known), schema::sections_with(key));
    if key.contains([':', '=']) {
        "unknown key; write `key: value`, with a space after the colon".to_owned()
    } else if !homes.is_empty() {
        format!("unknown key here; it belongs {}, so check its indentation{near}", homes.join(" or "))
    } else if near.is_empty() {
        format!("unknown key; the keys here are {}", known.join(", "))
    } else {
        format!("unknown key{near}")
    }
}
