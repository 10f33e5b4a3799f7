//! Stacks that unwind data alone does not lead through.

use std::process::Command;

use pilotlight_tests::{Folded, FoldedStack};

use crate::{assert_share, names::profile_waiting, path_of, profile};

fn scene(name: &str) -> Folded {
    profile(&format!("{} {name} 400 </dev/null", path_of("odd_stacks")))
}

/// The same for a process that was set up before pilotlight started, which is then read from `/proc`.
fn running_scene(name: &str) -> Folded {
    profile_waiting(Command::new(path_of("odd_stacks")).args([name, "400"]), "ready", |_| {})
}

#[track_caller]
fn assert_chain(what: &str, profile: &Folded, chain: &[&str]) {
    assert_share(what, profile, 0.95, |stack| stack.frames[0] != "[truncated]" && stack.has_chain(chain));
}

#[test]
fn code_that_was_copied_to_plain_memory_keeps_its_names_and_callers() {
    for profile in [scene("moved"), running_scene("moved")] {
        assert_chain("copied code", &profile, &["_start", "main", "repeat", "moved_caller", "moved_leaf"]);
    }
}

#[test]
fn generated_code_without_a_frame_pointer_is_passed_by_reading_it() {
    assert_chain("stub", &scene("stub"), &["_start", "main", "repeat", "through_stub", "[jit]", "leaf"]);
}

#[test]
fn assembly_that_aligns_its_stack_is_passed() {
    assert_chain("aligned", &scene("aligned"), &["_start", "main", "repeat", "aligned"]);
}

#[test]
fn a_frame_larger_than_the_copy_does_not_hide_its_callers() {
    assert_chain("large frame", &scene("large"), &["_start", "main", "repeat", "large", "leaf"]);
}

#[test]
fn a_fiber_is_whole_at_its_start() {
    for start in ["context", "null"] {
        assert_chain(start, &scene(start), &["fiber", "repeat", "leaf"]);
    }
}

#[test]
fn ten_thousand_code_mappings_do_not_crowd_out_the_libraries() {
    let followed = scene("mappings").filter(|stack| stack.has("leaf"));
    for profile in [followed, running_scene("mappings")] {
        assert_chain("mappings", &profile, &["_start", "main", "repeat", "leaf"]);
    }
}

fn go(scene: &str, milliseconds: u32) -> Folded {
    profile(&format!("{} {scene} {milliseconds}", path_of("stacks_go")))
}

#[test]
fn growing_a_goroutines_stack_is_billed_to_the_goroutine() {
    let copying = go("grow", 1200).filter(|stack: &FoldedStack| stack.has("runtime.copystack"));
    assert_chain(
        "Go growth",
        &copying,
        &["runtime.goexit", "main.descend", "runtime.morestack", "runtime.copystack"],
    );
}

#[test]
fn go_that_c_calls_back_reaches_the_goroutines_start() {
    let chain = [
        "runtime.goexit",
        "main.main",
        "main.callback",
        "runtime.cgocallback",
        "main.calledBack",
        "main.inlined",
    ];
    assert_chain("Go callback", &go("callback", 600), &chain);
}

#[test]
fn stripped_go_has_its_inlined_functions() {
    assert_chain(
        "Go inlined",
        &go("inlined", 600),
        &["main.main", "main.inlined", "main.between", "main.innermost"],
    );
}
