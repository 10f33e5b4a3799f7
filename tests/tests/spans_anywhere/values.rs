//! Arguments and results of user functions.

use pilotlight_tests::{private_workload, run_pilotlight};

use super::*;

#[test]
fn results_are_counted_exactly_and_errors_go_by_their_names() {
    let result = timed("results", &["find_user", "--by", "retval"]);
    assert_eq!(series(&result), ["retval=-1: 2", "retval=0: 10", "retval=7: 10", "retval=ENOENT: 10"]);
    let plain = timed("results", &["find_user", "--by", "arg1:string,retval:s32"]);
    let expected = [
        "guests retval=-2: 5",
        "guests retval=7: 10",
        "users retval=-1: 2",
        "users retval=-2: 5",
        "users retval=0: 10",
    ];
    assert_eq!(series(&plain), expected.map(|rest| format!("arg1={rest}")));
}

#[test]
fn an_integer_argument_keeps_its_sign() {
    let mut expected: Vec<_> = (-2..30).map(|id| format!("arg0={id}: 1")).collect();
    expected.sort();
    assert_eq!(series(&timed("results", &["find_user", "--by", "arg0"])), expected);
}

#[test]
fn a_thousand_different_sizes_leave_room_for_the_error_that_follows() {
    let all = series(&timed("results", &["measure", "--by", "retval"]));
    assert!(
        all.contains(&"retval=EIO: 3".into()) && all.iter().any(|one| one.starts_with("overflow=true")),
        "{all:?}"
    );
}

#[test]
fn go_has_its_arguments_and_results_in_other_registers() {
    let binary = private_workload("shop_go").display().to_string();
    let flags = [
        "latency",
        "main.divide",
        "--by",
        "arg0,arg1,retval",
        "-o",
        "json",
        "--binary",
        &binary,
        "-c",
        &binary,
    ];
    assert_eq!(
        series(&run_pilotlight(&flags).success().json()),
        ["arg0=-12 arg1=-4 retval=3: 2", "arg0=42 arg1=6 retval=7: 5"]
    );
}

#[test]
fn an_argument_that_is_in_no_register_is_refused() {
    assert!(
        latency("results", &["find_user", "--by", "arg6"]).exits_with(1).stderr.contains("only the first 6")
    );
}
