//! The JSON schema of the config, made from its types.

use serde_json::Value;

use super::Config;

/// The text of `config/schema.json`.
pub fn schema() -> String {
    format!("{:#}\n", tree())
}

pub(super) fn tree() -> Value {
    schemars::schema_for!(Config).to_value()
}

/// What a key holds when it is set: past references, and past the `null` of an optional key.
pub(super) fn resolve<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    let referred = schema["$ref"].as_str().and_then(|name| root.pointer(name.trim_start_matches('#')));
    referred.or(schema["anyOf"].get(0)).map_or(schema, |inner| resolve(root, inner))
}

/// Whether a value may be of this JSON type.
pub(super) fn takes(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind
        || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|own| own == kind))
}

/// The words among which a value is chosen; none if it is free.
pub(super) fn words(schema: &Value) -> Vec<&str> {
    let choices = ["enum", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    choices.filter_map(|choice| choice.get("const").unwrap_or(choice).as_str()).collect()
}

/// Where a key of this name is allowed: `at the top level`, `under cpu`.
pub(super) fn sections_with(key: &str) -> Vec<String> {
    let (root, mut homes) = (tree(), Vec::new());
    search(&root, &root, "", key, &mut homes);
    homes
}

fn search(root: &Value, schema: &Value, path: &str, key: &str, homes: &mut Vec<String>) {
    let section = resolve(root, schema.get("items").unwrap_or(schema));
    for (name, inner) in section["properties"].as_object().into_iter().flatten() {
        if name == key {
            homes.push(if path.is_empty() { "at the top level".to_owned() } else { format!("under {path}") });
        }
        search(root, inner, format!("{path}.{name}").trim_start_matches('.'), key, homes);
    }
}
