//! The chart's values.

use std::process::Command;

use pilotlight_tests::{checkout, run};

use crate::frozen::{self, assert_same_values, yaml};

fn render(flags: &[&str]) -> String {
    run(Command::new(checkout().join("scripts/render-manifests")).args(flags)).success().stdout
}

#[test]
fn every_released_helm_value_keeps_its_default() {
    let today = yaml(&checkout().join("deploy/helm/pilotlight/values.yaml"));
    for path in frozen::paths("helm/values.yaml") {
        assert_same_values(&yaml(&path), &today, "");
    }
}

#[test]
fn every_released_helm_value_still_reaches_the_manifests() {
    let lines = frozen::lines("helm/effects.txt");
    let effects: Vec<_> = lines.iter().map(|line| line.split_once(" => ").unwrap()).collect();
    let flags: Vec<_> = effects.iter().flat_map(|(setting, _)| ["--set", setting]).collect();
    let (before, after) = (render(&[]), render(&flags));
    for (setting, effect) in effects {
        let (text, appears) = effect.strip_prefix("no ").map_or((effect, true), |text| (text, false));
        assert_eq!(
            (before.contains(text), after.contains(text)),
            (!appears, appears),
            "{setting} => {effect}"
        );
    }
}
