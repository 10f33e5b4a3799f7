//! `pilotlight profile offcpu`.

use pilotlight_tests::{Cgroup, Folded, Signal, run_pilotlight, workload};

use super::rig::*;

#[test]
fn a_lock_a_disk_a_sleep_a_quota_and_a_hog_each_get_their_share_and_their_function() {
    let cgroup = Cgroup::create();
    let mut free =
        Waits::start(4.0, &["hold_lock", "wait_for_lock", "sync_file", "take_nap", "compete", "compete"]);
    let mut limited = Waits::start(4.0, &["spin"]);
    cgroup.add(limited.process.pid());
    cgroup.limit(10);
    // A quick disk's waits are shorter than the default minimum.
    let mut profiler = free.profiler(&["--pid", &limited.pid(), "--min", "10us"]);
    limited.begin();
    let (jobs, spin) = (free.run(), limited.jobs()["spin"]);
    let throttled = cgroup.throttled_seconds();
    let profile = Waited::parse(&profiler.stop(Signal::SIGINT).success().stdout);

    let expected = [
        ("wait_for_lock", "sleep", jobs["wait_for_lock"].asleep),
        ("sync_file", "io", jobs["sync_file"].asleep),
        ("take_nap", "sleep", jobs["take_nap"].asleep),
        ("spin", "throttled", throttled.min(spin.runqueue)),
        ("compete", "runqueue", jobs["compete"].runqueue),
    ];
    let all: f64 = expected.iter().map(|(.., seconds)| seconds).sum();
    for (function, state, seconds) in expected {
        assert_near(
            &format!("{function}, {state}"),
            profile.seconds(function, state) / all,
            seconds / all,
            0.03,
        );
    }
    assert_eq!(profile.seconds("compete", "throttled") + profile.seconds("take_nap", "io"), 0.0, "{profile}");
    assert!(
        profile
            .at("sync_file", "io")
            .all(|stack| stack["kernel_stack"][0].as_str().unwrap().contains("entry_")),
        "{profile}"
    );
    assert_eq!(profile.waits("asm_sysvec_irq_work", ""), 0.0, "{profile}");
}

#[test]
fn long_waits_are_all_taken_in_a_flood_of_short_ones() {
    let mut waits = Waits::start(3.0, &["ping", "blink", "blink", "blink", "blink", "take_long_nap"]);
    let mut profiler = waits.profiler(&["--min", "0"]);
    let jobs = waits.run();
    let profile = Waited::parse(&profiler.stop(Signal::SIGINT).success().stdout);
    let (nap, blink) = (jobs["take_long_nap"], jobs["blink"]);
    assert_eq!(profile.waits("take_long_nap", "sleep"), nap.calls, "{profile}");
    assert_near("the naps", profile.seconds("take_long_nap", "sleep"), nap.asleep, 0.02 * nap.asleep);
    assert_near("the sampled waits", profile.seconds("blink", "sleep"), blink.asleep, 0.15 * blink.asleep);
}

#[test]
fn waits_below_the_minimum_are_left_out() {
    let mut waits = Waits::start(2.0, &["take_nap", "take_long_nap"]);
    let mut profiler = waits.profiler(&["--min", "190ms", "--state", "sleep"]);
    let jobs = waits.run();
    let profile = Waited::parse(&profiler.stop(Signal::SIGINT).success().stdout);
    assert_eq!(profile.waits("take_long_nap", ""), jobs["take_long_nap"].calls, "{profile}");
    // On a busy machine, a short nap may be held up for that long.
    assert!(profile.waits("take_nap", "") < jobs["take_nap"].calls / 10.0, "{profile}");
}

#[test]
fn an_idle_pool_counts_as_one_thread_and_threads_stuck_on_a_lock_count_each() {
    let waits = Waits::start(0.0, &["pool", "deadlock"]);
    let profile = Waited::parse(&waits.profiler(&["-t", "3"]).wait().success().stdout);
    let (pool, stuck) = (profile.seconds("await_work", "sleep"), profile.seconds("deadlock", "sleep"));
    assert!(stuck >= 3.0 * 3.0, "{profile}");
    assert!(profile.at("deadlock", "").all(|stack| stack["idle"] == false), "{profile}");
    let idle: Vec<_> = profile.at("await_work", "").filter(|stack| stack["idle"] == true).collect();
    assert!(idle.len() == 1 && idle[0]["comm"] == "pool-*", "{profile}");
    assert!((3.0..stuck).contains(&pool), "{pool}\n{profile}");
}

#[test]
fn a_process_that_was_stopped_before_the_profile_began_is_shown_where_it_stands() {
    let mut waits = Waits::start(600.0, &["take_long_nap"]);
    waits.begin();
    let in_nap = |waits: &Waits| Waited::parse(&waits.profiler(&["-t", "1"]).wait().success().stdout);
    assert!(in_nap(&waits).seconds("take_long_nap", "sleep") > 0.0);
    waits.process.signal(Signal::SIGSTOP);
    let profile = in_nap(&waits);
    assert!(profile.seconds("take_long_nap", "stopped") >= 1.0, "{profile}");
    assert!(profile.at("take_long_nap", "stopped").all(|stack| stack["idle"] == false), "{profile}");
}

#[test]
fn every_format_weighs_by_time() {
    let command = format!("echo | {} 1 take_long_nap", workload("waits").display());
    let output =
        |format| run_pilotlight(&["profile", "offcpu", "-o", format, "-c", &command]).success().stdout;
    let folded = Folded::parse(&output("folded"));
    assert!(folded.count(|stack| stack.has_chain(&["work", "take_long_nap"])) > 800_000_000, "{folded}");
    let table = output("columns");
    assert!(table.split_whitespace().skip(3).take(4).eq(["COUNT", "TIME", "STATE", "IDLE"]), "{table}");
    assert!(table.contains("        take_long_nap\n"), "{table}");
    assert!(output("report").contains(" s of waiting in "));
    assert!(output("svg").contains("take_long_nap"));
    let refused = run_pilotlight(&["profile", "offcpu", "--min", "2h", "-c", "true"]).exits_with(2);
    assert!(refused.stderr.contains("--min: 2h is out of range"), "{}", refused.stderr);
}
