//! Functions that end in a jump to another file, or through a pointer.

use std::process::Command;

use pilotlight_tests::{Exporter, Process, eventually, private_workload};

use super::*;

#[test]
fn the_whole_call_is_timed_from_the_first_with_its_result_and_no_warning() {
    for (function, returns) in [("nap", 0), ("dispatch", 5)] {
        let finished = latency("naps", &[function, "--by", "retval"]).success();
        let result = finished.json();
        assert_eq!((at_least(&result, 20), &result["partial"]), (10, &0.into()), "{result}");
        assert_eq!(series(&result), [format!("retval={returns}: 10")]);
        assert!(!finished.stderr.contains("jump"), "{}", finished.stderr);
    }
}

#[test]
fn a_caller_that_cannot_be_foreseen_is_learnt_and_the_calls_until_then_are_owned_up_to() {
    let result = timed("pointers", &["dispatch"]);
    let partial = result["partial"].as_u64().unwrap();
    assert!(result["count"] == 100 && at_least(&result, 20) == 100 - partial && partial < 50, "{result}");
}

#[test]
fn calls_from_generated_code_stay_partial_and_the_result_gives_their_share() {
    let finished = latency("generated", &["dispatch"]).success();
    let result = finished.json();
    assert!(result["count"] == 20 && result["partial"] == 5 && result["partial_share"] == 0.25, "{result}");
    assert!(finished.stderr.contains("5 calls (25.0%) are timed only up to a jump"), "{}", finished.stderr);
}

#[test]
fn the_metrics_and_the_status_give_that_share_too() {
    let binary = private_workload("shop_probes");
    let mut shell =
        Process::spawn(Command::new("sh").args(["-c", "read go; exec $0 generated"]).arg(&binary));
    let config = format!(
        "limits: {{cpu: off, cpu_per_core: off}}\nprobes: [{{function: dispatch, binary: {binary:?}}}]"
    );
    let exporter = Exporter::start_with(&config, &["--pid", &shell.pid().to_string()]);
    let status = || exporter.status()["probes"][1].clone();
    assert_eq!(status()["warnings"], serde_json::json!([]));
    shell.send_line("go");
    shell.wait().success();
    let partial =
        || exporter.metrics().value("pilotlight_probe_partial_calls_total", &[("probe", "dispatch")]);
    eventually("five partial calls", || (partial() == 5.0).then_some(()));
    assert!(
        status()["partial_share"] == 0.25 && status()["warnings"][0].as_str().unwrap().contains("25.0%"),
        "{}",
        status()
    );
}

#[test]
fn a_forged_return_address_puts_no_breakpoint_inside_an_instruction() {
    let result = timed("forged", &["nap"]);
    assert!(result["count"] == 25 && result["partial"] == 25, "{result}");
}
