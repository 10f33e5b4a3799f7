//! The releases' files, and the comparison with today.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use pilotlight_tests::checkout;
use serde_json::Value;

/// What today's product was seen to offer, in the wording of the frozen lists.
pub type Facts = BTreeSet<String>;

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// The path `name` in each release's folder.
pub fn paths(name: &str) -> Vec<PathBuf> {
    let releases = entries(&checkout().join("tests/tests/host_released")).filter(|path| path.is_dir());
    let paths: Vec<_> = releases.map(|release| release.join(name)).collect();
    assert!(!paths.is_empty(), "no release is frozen");
    paths
}

/// The files in each release's `folder`.
pub fn files(folder: &str) -> Vec<PathBuf> {
    let files: Vec<_> = paths(folder).iter().flat_map(|folder| entries(folder)).collect();
    assert!(!files.is_empty(), "{folder} is empty");
    files
}

fn lines_of(path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

/// The lines of each release's list `name`, without comments.
pub fn lines(name: &str) -> Facts {
    let lines: Facts = paths(name).iter().flat_map(|path| lines_of(path)).collect();
    assert!(!lines.is_empty(), "{name} is empty");
    lines
}

/// Fails with the lines of the list `name` that are no longer true.
pub fn still_offered(name: &str, today: &Facts) -> Result<(), String> {
    for path in paths(name) {
        let released = lines_of(&path);
        if released.is_empty() {
            let all = Vec::from_iter(today.iter().cloned()).join("\n");
            return Err(format!("{} is empty; today it would hold:\n{all}\n", path.display()));
        }
        let gone: Vec<_> = released.into_iter().filter(|fact| !today.contains(fact)).collect();
        if !gone.is_empty() {
            return Err(format!("released in {}, and now missing:\n{}", path.display(), gone.join("\n")));
        }
    }
    Ok(())
}

#[track_caller]
pub fn assert_still_offered(name: &str, today: &Facts) {
    if let Err(missing) = still_offered(name, today) {
        panic!("{missing}");
    }
}

pub fn yaml(path: &Path) -> Value {
    serde_yaml::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// Asserts that `today` has every key of `released`, with the same value.
#[track_caller]
pub fn assert_same_values(released: &Value, today: &Value, path: &str) {
    match (released, today) {
        (Value::Object(keys), Value::Object(_)) => {
            keys.iter()
                .for_each(|(key, value)| assert_same_values(value, &today[key], &format!("{path}.{key}")));
        }
        _ => assert_eq!(released, today, "the default of {path} has changed"),
    }
}
