//! `pilotlight latency`.

use pilotlight_tests::{Finished, Signal, private_workload, run_pilotlight, start_one_shot};

use crate::driver::loop_packets;

/// Times `function` while the workload does one action.
fn latency(function: &str, action: &str, flags: &[&str]) -> Finished {
    let binary = private_workload("calls").display().to_string();
    let command = format!("sh -c 'echo 1 {action} | {binary} >/dev/null'");
    run_pilotlight(&[&["latency", function, "--binary", &binary, "-c", &command], flags].concat())
}

#[test]
fn json_has_the_count_and_the_figures_of_a_known_delay() {
    let result = latency("delay", "delay 8 10000", &["-o", "json", "--slow", "1ms"]).success().json();
    assert!(result["calls"] == 8 && result["count"] == 8 && result["estimated"] == false, "{result}");
    let figure = |name: &str| result[format!("{name}_ns")].as_f64().unwrap();
    // A quantile is known to within a bucket, a ninth of its value.
    assert!(
        figure("p50") > 9e6 && figure("p50") <= figure("p99") && figure("p99") <= figure("max"),
        "{result}"
    );
    assert!(
        (10e6..=figure("max")).contains(&figure("mean")) && figure("sum") <= figure("elapsed"),
        "{result}"
    );
    assert!((share_in_stacks(&result) - 1.0).abs() < 0.01, "{result}");
}

/// The weight of the slow stacks, as a share of the time that all calls took.
fn share_in_stacks(result: &serde_json::Value) -> f64 {
    let weights = result["slow"].as_array().unwrap().iter().map(|stack| stack["ns"].as_f64().unwrap());
    weights.sum::<f64>() / result["sum_ns"].as_f64().unwrap()
}

#[test]
fn stacks_that_the_rate_limit_leaves_out_are_made_up_for_by_weight() {
    let result = latency("delay", "delay 200 25000", &["-o", "json", "--slow", "1ms"]).success().json();
    assert!((0.55..1.8).contains(&share_in_stacks(&result)), "{result}");
}

#[test]
fn text_has_a_histogram_for_each_key_and_the_slow_stacks() {
    let text = latency("serve", "callers 200 30000", &["--by", "comm", "--slow", "20ms"]).success().stdout;
    for part in
        ["serve (uprobe): 200 calls", "comm=calls", "####", "count 200  mean ", " p50 ", " p99 ", " max "]
    {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
    assert!(text.contains("    serve\n    slow_caller\n"), "{text}");
}

#[test]
fn ctrl_c_ends_the_timing_of_a_kernel_function_with_its_result() {
    let mut latency = start_one_shot(&["latency", "net_rx_action", "--by", "cpu", "-o", "json"]);
    loop_packets(200);
    let result = latency.stop(Signal::SIGINT).success().json();
    let series = result["series"].as_array().unwrap();
    assert!(series.iter().all(|one| one["labels"]["cpu"].is_string()), "{result}");
    assert!(series.iter().map(|one| one["count"].as_u64().unwrap()).sum::<u64>() >= 100, "{result}");
}

#[test]
fn it_says_when_its_cpu_limit_made_the_counts_estimates() {
    let finished = latency("tick", "paced 3000 1000000", &["--cpu-per-core", "1%"]).success();
    assert!(finished.stderr.contains("--cpu-per-core") && finished.stdout.contains("about "), "{finished:?}");
}

#[test]
fn a_missing_function_exits_1_and_bad_usage_exits_2() {
    assert!(latency("tik", "tick 1 0", &[]).exits_with(1).stderr.contains("did you mean tick"));
    assert!(
        latency("tick", "tick 1 0", &["--by", "file->f_mode"])
            .exits_with(2)
            .stderr
            .contains("cpu, comm, pod, retval")
    );
}
