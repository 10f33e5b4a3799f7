//! The JSON schema of the config, made from its types.

use serde_json::Value;

use super::Config;

/// The text of `config/schema.json`.
pub fn schema() -> String {
    format!("{:#}\n", schemars::schema_for!(Config).as_value())
}

/// Where a key of this name is allowed: `at the top level`, `under cpu`.
pub(super) fn sections_with(key: &str) -> Vec<String> {
    let root = schemars::schema_for!(Config).to_value();
    let mut homes = Vec::new();
    search(&root, &root, "", key, &mut homes);
    homes.dedup();
    homes
}

fn search(root: &Value, schema: &Value, path: &str, key: &str, homes: &mut Vec<String>) {
    let referred = schema["$ref"].as_str().and_then(|name| root.pointer(name.trim_start_matches('#')));
    let choices = ["anyOf", "oneOf"].into_iter().filter_map(|word| schema[word].as_array()).flatten();
    for same_place in referred.into_iter().chain(schema.get("items")).chain(choices) {
        search(root, same_place, path, key, homes);
    }
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        if name == key {
            homes.push(if path.is_empty() { "at the top level".to_owned() } else { format!("under {path}") });
        }
        search(root, inner, format!("{path}.{name}").trim_start_matches('.'), key, homes);
    }
}
