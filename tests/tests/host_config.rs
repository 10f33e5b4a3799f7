//! The config files, the schema and the alert rules that ship, and bad configs at the command line.

use std::{fs, path::PathBuf, process::Command};

use pilotlight_tests::{Finished, checkout, run, run_pilotlight};

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(checkout().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn with_config(command: &[&str], text: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("p.yml");
    fs::write(&path, text).unwrap();
    run_pilotlight(&[command, &["--config", path.to_str().unwrap()]].concat())
}

#[test]
fn a_bad_config_exits_2_with_its_file_line_key_and_fix() {
    for (text, place, fix) in [
        ("cpu:\n  enabled: true\n  frequncy: 5", "p.yml:3: cpu.frequncy:", "did you mean frequency?"),
        ("probes:\n  - vfs_read\n  - function: vfs_read", "p.yml:3: probes[1]", "name"),
        ("probes:\n  - function: vfs_read\n    sample: 0", "p.yml:3: probes[0].sample:", "from 1 to"),
    ] {
        for command in [&["serve"][..], &["check", "--offline"]] {
            let error = with_config(command, text).exits_with(2).stderr;
            assert!(error.contains(place) && error.contains(fix), "{error}");
        }
    }
    let missing = run_pilotlight(&["serve", "--config", "/no/such.yml"]).exits_with(2);
    assert!(missing.stderr.contains("/no/such.yml: cannot read"), "{}", missing.stderr);
}

#[test]
fn the_committed_schema_is_current() {
    let committed = fs::read_to_string(checkout().join("config/schema.json")).unwrap();
    let current = run_pilotlight(&["schema"]).success().stdout;
    assert!(committed == current, "regenerate it with `cargo run -- schema >config/schema.json`");
}

#[test]
fn every_example_config_validates() {
    let mut examples = files("config", "yml");
    examples.retain(|path| !path.file_name().unwrap().to_string_lossy().starts_with("alerts"));
    assert!(examples.len() >= 2);
    for path in examples {
        run_pilotlight(&["check", "--offline", "--config", path.to_str().unwrap()]).success();
    }
}

/// A block is taken for a config, and not for another tool's file, if its first key is one of ours.
#[test]
fn every_config_in_the_manual_validates() {
    let schema = run_pilotlight(&["schema"]).success().json();
    let mut checked = 0;
    for page in [files("docs", "md"), files(".", "md")].concat() {
        let text = fs::read_to_string(&page).unwrap();
        for block in text.split("\n```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()) {
            let first =
                block.lines().find(|line| !line.starts_with('#')).and_then(|line| line.split(':').next());
            if first.is_some_and(|key| key.starts_with("x-") || schema["properties"].get(key).is_some()) {
                println!("{}:\n{block}", page.display());
                with_config(&["check", "--offline"], block).success();
                checked += 1;
            }
        }
    }
    assert!(checked >= 3);
}

#[test]
fn the_alerts_fire_on_trouble_and_not_on_noise() {
    run(Command::new("promtool").args(["test", "rules"]).arg(checkout().join("config/alerts_test.yml")))
        .success();
}

#[test]
fn every_alert_has_a_runbook_and_a_dashboard() {
    let rules = fs::read_to_string(checkout().join("config/alerts.yml")).unwrap();
    let runbooks = fs::read_to_string(checkout().join("docs/runbooks.md")).unwrap();
    let alerts: Vec<&str> = rules.split("- alert: ").skip(1).collect();
    assert!(!alerts.is_empty());
    for rule in alerts {
        let name = rule.lines().next().unwrap();
        assert!(runbooks.contains(&format!("\n## {name}\n")), "{name} has no section");
        assert!(rule.contains(&format!("runbook: docs/runbooks.md#{}\n", name.to_lowercase())), "{name}");
        assert!(rule.contains("dashboard: /d/pilotlight-"), "{name}");
    }
}
