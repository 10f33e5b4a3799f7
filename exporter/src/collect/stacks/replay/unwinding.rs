use std::collections::BTreeSet;

use super::*;

/// The distinct user stacks of a scene, which must have some samples. `call` is its system calls.
fn stacks_of(windows: &[Arc<Window>], scene: &str) -> Vec<String> {
    let samples: Vec<_> = cpu_samples(windows).filter(|sample| sample.labels.get("comm") == scene).collect();
    assert!(samples.iter().map(|sample| sample.count).sum::<u64>() >= 5, "{scene} has too few samples");
    let stacks = samples.iter().map(|sample| folded(sample)[0].trim_end_matches(";call").to_owned());
    stacks.collect::<BTreeSet<_>>().into_iter().collect()
}

fn truncated(replay: &Replay, reason: &str) -> u64 {
    replay.counter("pilotlight_truncated_stacks_total", [("reason", reason)])
}

#[test]
fn code_without_frame_pointers_gives_its_chain_with_inlined_functions_and_lines() {
    let windows = Replay::new(ROOMY).finish();
    assert_eq!(stacks_of(&windows, "chain"), ["_start;play;outer;inlined;leaf"]);

    let sample = cpu_samples(&windows).find(|sample| sample.labels.get("comm") == "chain").unwrap();
    let (_, line) =
        sample.stack.functions_from_root().find(|(_, line)| &*line.function == "inlined").unwrap();
    let source_line = include_str!("scenes.c").lines().nth(line.line as usize - 1).unwrap();
    assert_eq!(source_line.trim(), r#"leaf("chain");"#);
    assert!(line.file.as_ref().unwrap().ends_with("scenes.c"));
}

#[test]
fn code_without_unwind_data_is_passed_by_reading_it() {
    assert_eq!(stacks_of(&Replay::new(ROOMY).finish(), "bare"), ["_start;play;bare;leaf"]);
}

#[test]
fn a_child_has_its_parents_code_until_it_runs_another_program() {
    let windows = Replay::new(ROOMY).finish();
    assert_eq!(stacks_of(&windows, "child"), ["_start;play;fork_and_exec;leaf"]);
    assert_eq!(stacks_of(&windows, "successor"), ["_start;play;successor"]);
}

#[test]
fn kernel_frames_are_named_and_lie_above_the_system_call() {
    let windows = Replay::new(ROOMY).finish();
    assert_eq!(stacks_of(&windows, "kernel"), ["_start;play;in_kernel"]);
    let mut samples = cpu_samples(&windows).filter(|sample| sample.labels.get("comm") == "kernel");
    let sample = samples.find(|sample| folded(sample)[1].contains("do_syscall_64")).unwrap();
    assert!(folded(sample)[1].starts_with("entry_SYSCALL_64"), "{:?}", folded(sample));
    assert!(sample.stack.frames().is_sorted_by_key(|frame| !frame.is_kernel()));
}

#[test]
fn a_stack_deeper_than_the_copy_keeps_its_leaf_and_says_why() {
    let mut replay = Replay::new(ROOMY);
    let taken = replay.scene("deep").len() as u64;
    let [stack] = &stacks_of(&replay.finish(), "deep")[..] else { panic!("one stack") };
    // The copy is four pages, the first of them in part, and a frame has about 1,000 bytes.
    let frames = stack.strip_prefix("[truncated];").unwrap().strip_suffix("leaf").unwrap();
    assert!((12..=17).any(|depth| frames == "descend;".repeat(depth)), "{stack}");
    assert_eq!(truncated(&replay, "stack_bytes"), taken);
}

#[test]
fn generated_code_is_named_by_its_perf_map_and_cut_without_a_frame_pointer() {
    let mut replay = Replay::new(ROOMY);
    let scene = replay.scene("generated");
    let (pid, taken) = (scene[0].origin.pid, scene.len() as u64);
    fs::create_dir(replay.path(&format!("proc/{pid}"))).unwrap();
    symlink(replay.path(""), replay.path(&format!("proc/{pid}/root"))).unwrap();
    fs::write(replay.path(&format!("tmp/perf-{pid}.map")), "70000000 a countdown\n").unwrap();
    replay.play_until(replay.end() + 2000 * MILLISECOND);
    assert_eq!(stacks_of(&replay.finish(), "generated"), ["[truncated];countdown"]);
    assert_eq!(truncated(&replay, "generated_code"), taken);
}

#[test]
fn a_page_that_could_not_be_copied_is_not_read() {
    let mut replay = Replay::new(ROOMY);
    let mut scene = replay.scene("chain");
    scene.iter_mut().for_each(|sample| sample.user.as_mut().unwrap().missing_pages = u64::MAX);
    let taken = scene.len() as u64;
    assert_eq!(stacks_of(&replay.finish(), "chain"), ["[truncated];leaf"]);
    assert_eq!(truncated(&replay, "page_missing"), taken);
}

#[test]
fn a_file_that_was_replaced_gives_no_names_rather_than_wrong_ones() {
    let mut replay = Replay::new(ROOMY);
    fs::copy(replay.path("app/first"), replay.path("app/new")).unwrap();
    fs::rename(replay.path("app/new"), replay.path("app/second")).unwrap();
    let taken = replay.scene("successor").len() as u64;
    let stacks = stacks_of(&replay.finish(), "successor");
    assert!(stacks.iter().all(|stack| stack.starts_with("[truncated];second+0x")), "{stacks:?}");
    assert!(truncated(&replay, "unreadable_file") >= taken);
}

#[test]
fn an_exec_whose_record_was_lost_gives_no_names_of_the_former_program() {
    let mut replay = Replay::new(ROOMY);
    let exec = replay.changes.iter().rposition(|(_, change)| matches!(change, Change::Exec { .. })).unwrap();
    replay.changes.truncate(exec + 1);
    replay.changes[exec].1 = Change::Lost(3);
    let windows = replay.finish();
    assert_eq!(stacks_of(&windows, "successor"), ["[truncated];[unknown]"]);
    assert_eq!(stacks_of(&windows, "child"), ["_start;play;fork_and_exec;leaf"]);
}

#[test]
fn every_sample_is_counted_once_as_complete_or_truncated() {
    let mut replay = Replay::new(ROOMY);
    let taken = replay.samples.len();
    let cut = replay.scene("deep").len() + replay.scene("generated").len();
    assert_eq!(count(&replay.finish()), taken);
    assert_eq!(replay.state.counts.samples(), ((taken - cut) as u64, cut as u64));
}
