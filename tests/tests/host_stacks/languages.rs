//! Stacks reach their thread's root.

use std::process::Command;

use pilotlight_tests::{Folded, FoldedStack, Process, Signal, Undo, start_one_shot};

use crate::{
    FREQUENCY, assert_share, path_of, profile, profile_with, reaches_root, roots::starts_or_ends_a_task,
};

#[track_caller]
fn assert_whole(what: &str, profile: &Folded, least_with_chain: f64, chain: &[&str]) {
    assert_share(&format!("{what}, whole"), profile, 0.99, reaches_root);
    assert_share(&format!("{what}, known chain"), profile, least_with_chain, |stack| stack.has_chain(chain));
}

fn chain(build: &str, mode: &str) -> Folded {
    profile(&format!("{} {mode} 700", path_of(build)))
}

fn has_part(stack: &FoldedStack, part: &str) -> bool {
    stack.frames.iter().any(|frame| frame.contains(part))
}

#[test]
fn c_is_whole_however_it_is_linked() {
    for build in ["chain", "chain_fixed", "chain_static", "chain_spie", "chain_clang"] {
        assert_whole(
            build,
            &chain(build, "libc"),
            0.97,
            &["_start", "main", "outer", "inner", "library_calls"],
        );
    }
}

#[test]
fn threads_are_whole_after_the_main_one_has_ended() {
    for build in ["chain", "chain_static"] {
        assert_whole(
            &format!("{build} threads"),
            &chain(build, "threads"),
            0.97,
            &["outer", "inner", "leaf"],
        );
    }
}

#[test]
fn stacks_pass_through_plt_stubs_and_the_vdso() {
    let through = ["_start", "main", "library_calls"];
    let calls = chain("chain", "plt");
    assert_whole("PLT", &calls, 0.97, &through);
    assert!(calls.count(|stack| stack.has_chain(&["_start", "library_calls", "chain@plt"])) > 0, "{calls}");
    for build in ["stub", "stub_static"] {
        let (stuck, stub) = (profile(&format!("{} 1000", path_of(build))), format!("{build}@plt"));
        assert_whole(build, &stuck, 0.97, &["_start", "main", "outer", &stub]);
        assert_share(
            &format!("{build}, in the stub"),
            &stuck.filter(|stack| stack.has(&stub)),
            1.0,
            reaches_root,
        );
    }
    let in_vdso = profile_with(&format!("{} vdso 700", path_of("chain")), &["--binary", "[vdso]"]);
    assert_whole("vDSO", &in_vdso, 0.97, &through);
}

#[test]
fn stacks_pass_through_signal_handlers() {
    for build in ["chain", "chain_static"] {
        assert_whole(
            &format!("{build} signal"),
            &chain(build, "signal"),
            0.97,
            &["_start", "main", "inner", "on_signal", "leaf"],
        );
    }
}

#[test]
fn a_library_opened_later_is_unwound_and_named() {
    let profile = profile(&format!("{} dlopen 450 {}", path_of("chain"), path_of("chain_lib.so")));
    assert_whole("dlopen", &profile, 0.75, &["_start", "main", "inner", "library_leaf"]);
}

#[test]
fn a_stack_deeper_than_the_copy_is_marked_unless_frame_pointers_lead_on() {
    let cut = |stack: &FoldedStack| {
        stack.frames[0] == "[truncated]" && stack.has_chain(&["descend", "descend", "leaf"])
    };
    assert_share("deep, marked", &chain("chain", "deep"), 0.97, cut);
    let all_frames = |stack: &FoldedStack| {
        stack.frames.iter().filter(|frame| *frame == "descend").count() == 61 && stack.has("outer")
    };
    assert_share("deep, frame pointers", &chain("chain_fp", "deep"), 0.97, all_frames);
}

#[test]
fn cpp_is_whole_and_demangled() {
    let profile = profile(&format!("{} 700", path_of("chain_cpp")));
    assert_whole("C++", &profile, 0.97, &["_start", "main", "shop::checkout"]);
    assert_share("C++ template", &profile, 0.9, |stack| {
        has_part(stack, "shop::Cart<std::") && !has_part(stack, "_ZN")
    });
}

#[test]
fn rust_is_whole_and_demangled() {
    assert_whole(
        "Rust",
        &profile(&format!("{} 1500", path_of("chain_rust"))),
        0.9,
        &["chain::outer", "chain::inner"],
    );
}

#[test]
fn stripped_go_is_whole_and_named() {
    for build in ["chain_go", "chain_go_pie", "chain_go_lld"] {
        // The rest is the collector's and the scheduler's.
        assert_whole(
            build,
            &profile(&format!("{} 500", path_of(build))),
            0.5,
            &["runtime.goexit", "main.outer", "main.inner"],
        );
    }
}

#[test]
fn python_is_whole() {
    let script = "import json,re,time\nwhile time.process_time() < 2: re.findall('[a-z]+', json.dumps([str(i) for i in range(999)]))";
    let profile = profile_with(&format!("/usr/bin/python3 -c \"{script}\""), &["--dispatch-frames"]);
    assert_whole("CPython", &profile, 0.9, &["_start", "Py_RunMain", "_PyEval_EvalFrameDefault", "<module>"]);
}

#[test]
fn xz_as_debian_ships_it_reaches_start() {
    let profile =
        profile("head -c 1500000 /dev/urandom | xz -T1 -3 >/dev/null").filter(|stack| stack.comm == "xz");
    assert_whole("xz", &profile, 0.9, &["_start", "lzma_code"]);
}

/// Profiles a runtime until it prints `done`. It must then wait for its input to end, since its perf
/// map is read through its process, however late that is on a busy machine.
fn profile_runtime(command: &str) -> Folded {
    let directory = tempfile::tempdir().unwrap();
    let script = format!("read go; exec {command}");
    let mut runtime = Process::spawn(Command::new("sh").args(["-c", &script]).current_dir(&directory));
    let pid = runtime.pid().to_string();
    let _map = Undo::shell(format!("rm -f /tmp/perf-{pid}.map"));
    let mut profiler = start_one_shot(&["profile", "cpu", "-F", FREQUENCY, "-o", "folded", "--pid", &pid]);
    runtime.send_line("");
    runtime.wait_for_stdout("done");
    Folded::parse(&profiler.stop(Signal::SIGINT).success().stdout)
}

#[test]
fn node_is_whole_through_its_jit_code() {
    let script = "function inner(n){return JSON.stringify(Array.from({length:n},(_,i)=>i*n).sort()).length};\
                  function outer(){let t=0;while(process.cpuUsage().user<8e5)t+=inner(3000);return t};outer();\
                  console.log('done');process.stdin.resume()";
    // Left to itself, V8 would take seconds to compile `outer`.
    let profile = profile_runtime(&format!("node --perf-basic-prof --always-sparkplug -e \"{script}\""));
    assert_share("Node, whole", &profile, 0.99, reaches_root);
    assert_share("Node, named", &profile, 0.3, |stack| {
        stack.has("_start") && has_part(stack, "outer [eval]")
    });
}

#[test]
fn java_is_whole_through_its_jit_code() {
    let java = format!("java -XX:+PreserveFramePointer -XX:-Inline -cp {} Chain 1600", path_of("chain_java"));
    let profile = profile_runtime(&java);
    assert_share("Java, whole", &profile, 0.99, reaches_root);
    assert_share("Java, named", &profile, 0.15, |stack| {
        stack.has("JavaMain") && has_part(stack, "Chain.inner")
    });
}

#[test]
fn musl_is_unwound_without_unwind_data() {
    let profile = chain("chain_musl", "libc");
    assert_share("musl, known chain", &profile, 0.9, |stack| {
        stack.has_chain(&["main", "outer", "inner", "library_calls"])
    });
    // musl's start-up code reaches the caller of `main` by jumps, so that is the root.
    assert_share("musl, whole", &profile, 0.9, |stack| {
        stack.frames[0] != "[truncated]" && stack.frames.get(1).is_some_and(|frame| frame == "main")
    });
}

fn is_in_chain(stack: &FoldedStack) -> bool {
    stack.has_chain(&["_start", "main", "outer", "inner", "leaf"])
}

/// Checks a loop of processes that live 50 ms, and returns their samples.
fn check_brief_processes() -> Folded {
    let profile = profile(&format!("for i in $(seq 12); do {} plain 48; done", path_of("chain")));
    let brief = profile.filter(|stack| stack.comm == "chain");
    assert_share("shell loop, whole", &profile, 0.99, reaches_root);
    let running = brief.filter(|stack| !starts_or_ends_a_task(stack) && !stack.has("_dl_start"));
    assert_share("shell loop, named between loading and exit", &running, 0.97, is_in_chain);
    brief
}

#[test]
fn processes_that_live_50_ms_are_whole_and_named() {
    check_brief_processes();
}

#[test]
fn a_parallel_compile_is_whole() {
    let source = pilotlight_tests::checkout().join("tests/workloads/stacks/chain.c");
    let profile = profile(&format!("seq 8 | xargs -P4 -I@ gcc -O2 -c -o /dev/null {}", source.display()));
    assert_share("parallel compile, whole", &profile, 0.98, reaches_root);
    let compiler = profile.filter(|stack| stack.comm == "cc1");
    assert_share("parallel compile, named", &compiler, 0.85, |stack| {
        stack.has_chain(&["_start", "main", "toplev::main"])
    });
}

mod alone {
    use super::*;

    /// Exec, loading and exit take about 3% of such a process's CPU time, and up to twice that on a busy machine.
    #[test]
    fn processes_that_live_50_ms_have_nearly_all_their_samples_in_the_known_chain() {
        assert_share("shell loop, named", &check_brief_processes(), 0.95, is_in_chain);
    }
}
