//! What holds for each runtime.

use pilotlight_tests::{
    Folded, FoldedStack, PATIENCE, Signal, eventually_within, pilotlight_binary, run_pilotlight, sh,
    start_one_shot,
};

use crate::books::{Runtime, assert_share, of_workers};

fn is_in_chain(runtime: &Runtime, stack: &FoldedStack) -> bool {
    // Nothing lies between them: the interpreter's own frames are folded away.
    let is_chain = |frames: &[String]| {
        runtime.is(&frames[0], "serve")
            && runtime.is(&frames[1], ".post")
            && [".tally", ".audit"].iter().any(|leaf| runtime.is(&frames[2], leaf))
    };
    stack.frames[0] != "[truncated]" && stack.frames.windows(3).any(is_chain)
}

#[track_caller]
fn assert_chain(runtime: &Runtime, what: &str, profile: &Folded, least: f64) {
    assert_share(&format!("{} {what}", runtime.name), &of_workers(profile), least, |stack| {
        is_in_chain(runtime, stack)
    });
}

pub fn the_known_chain_and_split_are_found(runtime: &Runtime) {
    let profile = runtime.cpu("chain 2");
    assert_chain(runtime, "known chain", &profile, 0.98);
    let chain = profile.filter(|stack| is_in_chain(runtime, stack));
    let share = chain.share(|stack| runtime.has_chain(stack, &[".tally"]));
    println!("{} split: {:.1}%", runtime.name, 100.0 * share);
    // Five standard deviations.
    assert!((share - 0.75).abs() < 5.0 * (0.75 * 0.25 / chain.total() as f64).sqrt(), "{share}\n{chain}");
}

pub fn a_busy_target_is_named_from_its_first_sample(runtime: &Runtime) {
    let mut books = runtime.start("", "chain 600");
    books.send_line("");
    let pid = books.pid().to_string();
    // So brief a profile is over before a recipe could be made from its samples.
    eventually_within(PATIENCE, "a profile of 5 ms with the chain in each sample", || {
        let brief = ["profile", "cpu", "-F", "997", "-o", "folded", "--timeout", "5ms", "--pid", &pid];
        let profile = of_workers(&Folded::parse(&run_pilotlight(&brief).success().stdout));
        let is_named = profile.total() >= 3 && profile.share(|stack| is_in_chain(runtime, stack)) == 1.0;
        if is_named { Ok(()) } else { Err(profile) }
    });
}

pub fn native_code_that_calls_back_lies_between_its_callers(runtime: &Runtime) {
    let chain = ["callback", runtime.calls_back, "rank", ".tally"];
    assert_share(
        &format!("{} callback", runtime.name),
        &of_workers(&runtime.cpu("callback 1")),
        0.95,
        |stack| stack.frames[0] != "[truncated]" && runtime.has_chain(stack, &chain),
    );
}

pub fn waits_have_the_chain_while_they_last_and_when_they_end(runtime: &Runtime) {
    let is_resting =
        |stack: &FoldedStack| runtime.has_chain(stack, &["waits", ".rest"]) && stack.leaf().ends_with("_[k]");
    // Fifty naps of 20 ms. The first may end before the runtime has been seen.
    let naps = runtime.profile(runtime.start("", "naps 1"), &["offcpu", "--state", "sleep"]);
    assert!(naps.count(is_resting) >= 900_000_000, "{naps}");

    let first = runtime.profile(runtime.start("", "sleep 0.5"), &["offcpu", "--state", "sleep"]);
    assert!(first.count(is_resting) >= 450_000_000, "{first}");

    // On a busy machine it may be over before the profile has started.
    eventually_within(PATIENCE, "a wait that began just before the profile, and ends in it", || {
        let mut books = runtime.start("", "sleep 2");
        books.send_line("");
        let mut profiler =
            start_one_shot(&["profile", "offcpu", "-o", "folded", "--pid", &books.pid().to_string()]);
        books.wait_for_stdout("done");
        let begun = Folded::parse(&profiler.stop(Signal::SIGINT).success().stdout);
        if begun.count(is_resting) > 0 { Ok(()) } else { Err(begun) }
    });

    let mut books = runtime.start("", "sleep 600");
    books.send_line("");
    let pid = books.pid().to_string();
    let finished = run_pilotlight(&["profile", "offcpu", "-o", "folded", "--pid", &pid, "--timeout", "1"]);
    let asleep = Folded::parse(&finished.success().stdout);
    assert!(asleep.count(is_resting) >= 900_000_000, "{asleep}");
}

pub fn every_thread_is_named(runtime: &Runtime) {
    // A worker of Node's first loads its own runtime.
    assert_chain(runtime, "threads", &runtime.cpu("threads 1.5"), 0.85);
}

pub fn forked_workers_are_named(runtime: &Runtime) {
    assert_chain(runtime, "forks", &runtime.cpu("forks 0.5"), 0.95);
}

pub fn coroutines_are_named(runtime: &Runtime) {
    assert_share(
        &format!("{} coroutines", runtime.name),
        &of_workers(&runtime.cpu("coroutines 1")),
        0.95,
        |stack| stack.frames[0] != "[truncated]" && runtime.has_chain(stack, &["pages", ".tally"]),
    );
}

pub fn compiled_code_is_passed(runtime: &Runtime) {
    let profile = runtime.profile(runtime.start(runtime.jit, "chain 1.5"), &["cpu", "-F", "997"]);
    // Some of the rest is the compiler's.
    assert_chain(runtime, "JIT", &profile, 0.9);
}

/// `even` calls only jobs called `job_of_even`, and `odd` the others. Each job is freed before the next is made.
/// Where an allocator hands out two addresses in turn, the lanes do not keep that step.
pub fn reused_addresses_give_no_wrong_name(runtime: &Runtime) {
    let profile = runtime.cpu("churn 3");
    let has_job = |stack: &FoldedStack, lane: &str| {
        stack.frames.iter().any(|frame| frame.contains(&format!("ob_of_{lane}")))
    };
    for (lane, other) in [("even", "odd"), ("odd", "even")] {
        let in_lane = profile.filter(|stack| runtime.has_chain(stack, &[lane]));
        assert_eq!(in_lane.count(|stack| has_job(stack, other)), 0, "{in_lane}");
        assert_share(&format!("{} churn, {lane}", runtime.name), &in_lane, 0.7, |stack| has_job(stack, lane));
    }
}

/// It starts deep in the stack, and is resumed from higher up.
pub fn a_greenlet_has_a_whole_stack_of_its_own(runtime: &Runtime) {
    assert_share("greenlets", &runtime.cpu("greenlets 1"), 0.95, |stack| {
        let has_others =
            runtime.has_chain(stack, &["Py_BytesMain"]) || stack.frames.contains(&"[unknown]".into());
        // The second is its name before CPython 3.11.
        let names = ["greenlets.<locals>.take_turns", "take_turns"];
        stack.frames[0] != "[truncated]"
            && !has_others
            && names.iter().any(|name| runtime.has_chain(stack, &[name, ".post"]))
    });
}

/// All are called `<module>`, and each is freed before the next is compiled.
pub fn modules_at_one_address_keep_their_files(runtime: &Runtime) {
    let (program, books) = (pilotlight_binary().display().to_string(), runtime.command(""));
    let profile = sh(&format!(
        "{program} profile cpu -F 997 -o pprof -c '{books} modules 1' </dev/null | zcat | strings"
    ));
    for letter in 'a'..='f' {
        assert!(profile.contains(&format!("/shop/chapter_{letter}.py")), "{letter}: {profile}");
    }
}

pub fn a_name_may_have_any_letter(runtime: &Runtime) {
    let profile = of_workers(&runtime.cpu("letters 0.5"));
    assert_share("letters", &profile, 0.9, |stack| runtime.has_chain(stack, &["zähle𠀀", "rank"]));
}
