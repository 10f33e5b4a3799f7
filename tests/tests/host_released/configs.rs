//! Config keys, example configs and presets.

use std::{fs, path::Path};

use pilotlight_tests::{checkout, run_pilotlight};
use serde_json::{Value, json};

use crate::frozen::{self, Facts, assert_same_values, assert_still_offered, yaml};

#[track_caller]
fn assert_valid(path: &Path) {
    run_pilotlight(&["check", "--offline", "--config", path.to_str().unwrap()]).success();
}

/// Gathers the keys, allowed words and defaults under one node of the schema.
fn read_schema(root: &Value, node: &Value, path: &str, facts: &mut Facts) {
    let list = |keyword| node[keyword].as_array().into_iter().flatten();
    let referred = node["$ref"].as_str().map(|pointer| root.pointer(&pointer[1..]).unwrap());
    for same_key in list("anyOf").chain(list("oneOf")).chain(referred) {
        read_schema(root, same_key, path, facts);
    }
    for (key, child) in node["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        read_schema(root, child, &path, facts);
        facts.insert(path);
    }
    for (keyword, step) in [("items", "[]"), ("additionalProperties", ".*")] {
        if node[keyword].is_object() {
            read_schema(root, &node[keyword], &format!("{path}{step}"), facts);
        }
    }
    facts.extend(list("enum").chain(node.get("const")).map(|word| format!("{path} may be {word}")));
    if [Value::Null, json!([]), json!({}), json!("")].iter().all(|empty| node["default"] != *empty) {
        facts.insert(format!("{path} is {} by default", node["default"]));
    }
}

#[test]
fn the_schema_has_every_released_key_word_and_default() {
    let (schema, mut facts) = (run_pilotlight(&["schema"]).success().json(), Facts::new());
    read_schema(&schema, &schema, "", &mut facts);
    assert_still_offered("config-keys.txt", &facts);
}

#[test]
fn every_released_config_is_accepted() {
    frozen::files("configs").iter().for_each(|path| assert_valid(path));
}

/// A unit test holds `config/default.yml` equal to the built-in defaults.
#[test]
fn the_released_defaults_are_unchanged() {
    for path in frozen::paths("configs/default.yml") {
        assert_same_values(&yaml(&path), &yaml(&checkout().join("config/default.yml")), "");
    }
}

#[test]
fn every_released_preset_still_has_its_probes() {
    let listing = run_pilotlight(&["check", "--list-presets"]).success().stdout;
    let config = tempfile::NamedTempFile::new().unwrap();
    for path in frozen::files("presets") {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut lines = listing.lines().skip_while(|line| !line.starts_with(&format!("{name}:")));
        let listed = lines.nth(1).unwrap_or_else(|| panic!("no preset {name} in:\n{listing}"));
        let today = yaml(&checkout().join(format!("config/presets/{name}.yml")));
        for probe in yaml(&path)["probes"].as_array().unwrap() {
            let function = probe.get("function").unwrap_or(probe).as_str().unwrap();
            assert!(listed.split_whitespace().any(|word| word == function), "{name} has lost {function}");
            assert!(today["probes"].as_array().unwrap().contains(probe), "{name} has changed {probe}");
        }
        fs::write(&config, format!("presets: [{name}]")).unwrap();
        assert_valid(config.path());
    }
}
