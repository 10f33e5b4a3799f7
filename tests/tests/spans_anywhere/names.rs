//! Names as they stand in the source, in `latency` and in `lines`.

use std::process::Command;

use pilotlight_tests::{Process, copy_program, private_workload, run_pilotlight, unique_name};

fn calls(command: &str, program: &str, function: &str) -> u64 {
    let (binary, common) =
        (private_workload(program).display().to_string(), ["-o", "json", "--cpu-per-core", "off", "-c"]);
    let own = if command == "lines" { vec![&*binary, function] } else { vec![function, "--binary", &binary] };
    let result = run_pilotlight(&[&[command], &own[..], &common, &[&format!("{binary} names")]].concat())
        .success()
        .json();
    assert!(command == "lines" || result["count"] == result["calls"], "{result}");
    result["calls"].as_u64().unwrap()
}

#[test]
fn hidden_functions_assembly_globs_and_a_virtual_destructor_count_each_call_once() {
    for (function, count) in [
        ("shop::hidden", 10),
        ("without_size", 10),
        ("without_type", 10),
        ("step_t*", 20),
        ("shop::Cart::~Cart", 20),
        ("shop::Wheel::~Wheel", 20),
    ] {
        assert_eq!(
            ["latency", "lines"].map(|command| calls(command, "shop_probes", function)),
            [count; 2],
            "{function}"
        );
    }
    assert_eq!(calls("latency", "shop_probes", "step_*"), 30);
}

#[test]
fn rust_methods_go_by_the_same_names_under_both_manglings() {
    for program in ["methods_default", "methods_v0"] {
        for (function, count) in [("shop::Till::open", 10), ("shop::Till::count", 20)] {
            assert_eq!(
                ["latency", "lines"].map(|command| calls(command, program, function)),
                [count; 2],
                "{program} {function}"
            );
        }
        assert_eq!(
            ["shop::Count::count", "shop::Shelf::take"].map(|function| calls("latency", program, function)),
            [20, 30]
        );
    }
}

#[test]
fn a_running_program_is_found_by_its_name_wherever_it_lies() {
    let (folder, name) = (tempfile::tempdir().unwrap(), unique_name("shop"));
    copy_program(private_workload("shop_probes"), folder.path().join(&name));
    let mut shop = Process::spawn(Command::new(folder.path().join(&name)).arg("wait"));
    shop.wait_for_stdout("done");
    assert_eq!(
        run_pilotlight(&["lines", &name, "find_user", "--list", "-o", "json"]).success().json()["function"],
        "find_user"
    );
    assert!(
        run_pilotlight(&["latency", "--list", "--binary", &name])
            .success()
            .stdout
            .contains("shop:order__start")
    );
    run_pilotlight(&[
        "latency",
        "find_user",
        "--binary",
        &name,
        "-t",
        "0.1",
        "--pid",
        &shop.pid().to_string(),
    ])
    .success();
}
