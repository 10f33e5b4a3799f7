//! Each folder in `tests/stored/` is a data folder from a real run, one for each format, and is never edited.
//! What they hold is read here as docs/storage.md describes format 1, without pilotlight's own code.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use pilotlight_tests::{Exporter, checkout, pilotlight, sh};
use serde_json::Value;

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn rows(table: &Value) -> &[Value] {
    table.as_array().unwrap()
}

fn row<'a>(table: &'a Value, index: &Value) -> &'a Value {
    &table[index.as_u64().unwrap() as usize]
}

/// What the windows of a folder add up to.
#[derive(Default)]
struct Sums {
    windows: usize,
    counters: BTreeMap<String, f64>,
    /// By route, and by the innermost function.
    stacks: BTreeMap<String, BTreeMap<String, u64>>,
}

fn sums(folder: &Path) -> Sums {
    let mut sums = Sums::default();
    for file in files(&folder.join("windows")) {
        let text = sh(&format!("zcat {}", file.display()));
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        sums.windows += 1;
        for (metric, series) in lines[0]["increases"].as_object().unwrap() {
            *sums.counters.entry(metric.clone()).or_default() +=
                rows(series).iter().map(|own| own[1].as_f64().unwrap()).sum::<f64>();
        }
        for profile in &lines[1..] {
            let route = profile["route"].as_str().unwrap();
            let leaves = sums.stacks.entry(route.into()).or_default();
            for sample in rows(&profile["samples"]) {
                let frame = row(&profile["frames"], rows(&sample[3]).last().unwrap());
                let function = row(&profile["texts"], &frame[3][0][0]).as_str().unwrap();
                // Folded stacks weigh a wait by its time, and any other by its count.
                let weight = &sample[if ["offcpu", "slow"].contains(&route) { 2 } else { 1 }];
                *leaves.entry(function.into()).or_default() += weight.as_u64().unwrap();
            }
        }
    }
    sums
}

#[test]
fn the_folder_of_format_1_opens_whole() {
    let folder = checkout().join("tests/stored/format-1");
    let (viewer, expected) = (Exporter::launch(pilotlight(&["view"]).arg(&folder), None), sums(&folder));
    let everything = "from=1&until=4000000000";

    assert!(expected.counters.len() >= 3);
    for (metric, &total) in &expected.counters {
        let answer = viewer.get(&format!("/windows?metric={metric}&{everything}")).ok().json();
        let series = rows(&answer["windows"]).iter().flat_map(|window| rows(&window["increases"]));
        let found: f64 = series.map(|own| own["amount"].as_f64().unwrap()).sum();
        assert!((found - total).abs() <= total / 1e9, "{metric}: {found}, not {total}");
        assert_eq!(rows(&answer["windows"]).len(), expected.windows);
    }

    assert_eq!(Vec::from_iter(expected.stacks.keys()), ["drops", "events", "offcpu", "profile", "slow"]);
    for (route, leaves) in &expected.stacks {
        let folded = viewer.folded(&format!("/debug/pprof/{route}?{everything}"));
        let count = |leaf: &String| {
            (leaf.clone(), folded.count(|stack| stack.leaf().trim_end_matches("_[k]") == leaf))
        };
        let found: BTreeMap<_, _> = leaves.keys().map(count).collect();
        assert_eq!(&found, leaves, "{route}");
    }

    let read = |file: &PathBuf| serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap();
    let (stored, served) = (files(&folder.join("incidents")), viewer.get("/incidents").ok().json());
    assert!(!stored.is_empty() && stored.len() == rows(&served["incidents"]).len());
    for (file, incident) in stored.iter().zip(rows(&served["incidents"]).iter().rev()) {
        let (then, now) = (&read(file)["finding"], &incident["findings"][0]);
        crate::frozen::assert_same_values(then, now, "finding");
        viewer.get(&format!("/incidents/{}.tar.gz", then["id"].as_str().unwrap())).ok();
    }
    let status = viewer.status();
    assert_eq!(status["node"], read(&folder.join("state.json"))["node"]);
    assert!(!viewer.log().contains("damaged"), "{}", viewer.log());
}
