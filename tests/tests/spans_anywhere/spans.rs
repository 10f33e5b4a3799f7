//! Spans and USDT sites. The workload fires a site only while its semaphore is raised.

use std::process::Command;

use pilotlight_tests::{Exporter, Process, private_workload, run_pilotlight, wait_until};

use super::*;

#[test]
fn a_pair_of_sites_is_timed_by_its_stem_its_first_name_or_both() {
    let both = ["--from", "usdt:shop:order__start", "--to", "usdt:shop:order-done"];
    for flags in [&["--usdt", "shop:order"][..], &["--usdt", "shop:order__start"], &both] {
        let result = timed("orders", &[flags, &["--by", "arg1"]].concat());
        assert_eq!(
            (series(&result), at_least(&result, 2)),
            (vec!["arg1=-1: 10".into(), "arg1=200: 20".into()], 30)
        );
    }
}

#[test]
fn a_site_by_itself_is_counted_by_its_arguments() {
    let result = timed("orders", &["--usdt", "shop:cache__miss", "--by", "arg0:string,arg1"]);
    assert_eq!(series(&result), ["arg0=prices arg1=-5: 20", "arg0=stock arg1=-5: 10"]);
}

#[test]
fn a_span_from_a_point_to_itself_is_the_time_between_two_passes() {
    let result = timed("orders", &["--from", "usdt:cache__miss", "--to", "usdt:cache__miss"]);
    assert_eq!((&result["calls"], at_least(&result, 2)), (&30.into(), 29), "{result}");
}

#[test]
fn a_key_joins_two_threads_in_any_order() {
    let result =
        timed("jobs", &["--from", "enqueue", "--to", "dequeue", "--key", "arg0=arg1", "--by", "arg0"]);
    assert_eq!(series(&result), ["arg0=1: 1", "arg0=2: 1", "arg0=3: 1"]);
    for one in result["series"].as_array().unwrap() {
        let job: f64 = one["labels"]["arg0"].as_str().unwrap().parse().unwrap();
        assert!(one["sum_ns"].as_f64().unwrap() >= (4.0 - job) * 20e6, "{one}");
    }
    assert_eq!(timed("jobs", &["--from", "enqueue", "--to", "dequeue"])["count"], 0, "the threads differ");
}

#[test]
fn a_span_leads_from_a_function_of_a_program_to_a_tracepoint() {
    let result = timed("opens", &["--from", "enqueue", "--to", "syscalls:sys_exit_openat", "--by", "retval"]);
    let failed: Vec<_> = series(&result).into_iter().filter(|one| one.contains("=E")).collect();
    assert!(result["count"] == 20 && failed == ["retval=ENOENT: 12", "retval=ENOTDIR: 3"], "{result}");
}

#[test]
fn a_span_between_tracepoints_has_the_fields_of_both() {
    let command = format!("{} opens", private_workload("shop_probes").display());
    let span =
        ["--from", "syscalls:sys_enter_openat", "--to", "syscalls:sys_exit_openat", "--by", "filename,ret"];
    let all = series(
        &run_pilotlight(&[&["latency", "-o", "json", "-c", &command], &span[..]].concat()).success().json(),
    );
    for expected in
        ["field_filename=/nowhere field_ret=ENOENT: 12", "field_filename=/dev/null/x field_ret=ENOTDIR: 3"]
    {
        assert!(all.contains(&expected.into()), "{all:?}");
    }
}

#[test]
fn a_running_program_gets_its_semaphores_raised_and_lowered_by_a_reload() {
    let binary = private_workload("shop_probes");
    let mut shop = Process::spawn(Command::new(&binary).arg("wait"));
    let mut rounds = 1;
    let mut order = |shop: &mut Process| {
        shop.send_line("go");
        rounds += 1;
        wait_until("a round", || shop.stdout().lines().count() == rounds);
    };
    shop.wait_for_stdout("done");
    let probe = format!(
        "probes: [{{name: order, binary: {binary:?}, from: 'usdt:shop:order__start', to: 'usdt:shop:order__done'}}]"
    );
    let config = format!("limits: {{cpu: off, cpu_per_core: off}}\n{probe}");
    let exporter = Exporter::start_with(&config, &["--pid", &shop.pid().to_string()]);
    let count =
        || exporter.metrics().histogram("pilotlight_probe_duration_seconds", &[("probe", "order")]).count;
    order(&mut shop);
    assert_eq!(count(), 30.0);
    exporter.reload("{}").ok();
    order(&mut shop);
    exporter.reload(&config).ok();
    order(&mut shop);
    assert_eq!(count(), 30.0);
}

#[test]
fn a_mistake_names_its_fix() {
    for (flags, cause) in [
        (&["--usdt", "shop:cache__mis"][..], "did you mean shop:cache__miss"),
        (&["--usdt", "shop:cache__miss", "--by", "arg2"], "it has 2 arguments"),
        (&["--from", "enqueue", "--to", "deqeue"], "did you mean dequeue"),
        (&["--from", "enqueue", "--to", "sched:sched_swich"], "did you mean sched:sched_switch"),
        (&["--from", "enqueue", "--to", "sched:sched_switch", "--by", "prev_pi"], "did you mean prev_pid"),
        (&["--from", "enqueue", "--to", "lock:contention_begin"], "could deadlock"),
    ] {
        let refused = latency("orders", flags).exits_with(1);
        assert!(refused.stderr.contains(cause), "{}", refused.stderr);
    }
}

#[test]
fn a_span_that_has_not_ended_and_a_value_that_cannot_be_read_are_owned_up_to() {
    let binary = private_workload("shop_probes").display().to_string();
    let span = ["--from", "usdt:cache__miss", "--to", "usdt:cache__miss", "--by", "arg1:string"];
    let common = ["latency", "--binary", &binary, "--cpu-per-core", "off", "-c", &format!("{binary} orders")];
    let text = run_pilotlight(&[&common[..], &span].concat()).success().stdout;
    assert!(text.contains("not timed: 1 (") && text.contains("no call had a value for --by"), "{text}");
}
