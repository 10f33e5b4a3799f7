//! The workloads, and how each runtime spells their functions.

use std::{env, process::Command};

use pilotlight_tests::{Folded, FoldedStack, Process, Signal, checkout, start_one_shot, workload};

pub struct Runtime {
    pub name: &'static str,
    program: &'static str,
    /// What comes before the scene.
    arguments: fn() -> String,
    /// What comes before the name of a method of `Books`, and of any other function.
    prefixes: [&'static str; 2],
    /// The frame, if it has a name in every build, of the native code that calls `rank`.
    pub calls_back: &'static str,
    /// The flags that switch its JIT on.
    pub jit: &'static str,
}

fn source(name: &str) -> String {
    checkout().join("tests/workloads/runtimes").join(name).display().to_string()
}

pub const PYTHON: Runtime = Runtime {
    name: "python",
    program: "/usr/bin/python3",
    arguments: || source("books.py"),
    prefixes: ["Books.", ""],
    calls_back: "ffi_call",
    jit: "",
};
pub const JVM: Runtime = Runtime {
    name: "jvm",
    program: "java",
    arguments: || format!("-cp {} com.shop.Books", workload("books_java").display()),
    prefixes: ["com.shop.Books.", "com.shop.Books."],
    calls_back: "Java_java_lang_Class_forName0",
    jit: "",
};
pub const NODE: Runtime = Runtime {
    name: "node",
    program: "node",
    arguments: || format!("--expose-gc {}", source("books.js")),
    prefixes: ["", ""],
    calls_back: "v8::internal::Builtin_JsonParse",
    jit: "",
};
pub const RUBY: Runtime = Runtime {
    name: "ruby",
    program: "/usr/bin/ruby",
    arguments: || format!("-W0 {}", source("books.rb")),
    prefixes: ["Books#", "Object#"],
    calls_back: "Enumerable#sort_by",
    jit: "--yjit",
};
pub const PHP: Runtime = Runtime {
    name: "php",
    program: "/usr/bin/php",
    arguments: || source("books.php"),
    prefixes: ["Books::", ""],
    calls_back: "array_map",
    jit: "-dopcache.enable_cli=1 -dopcache.jit=tracing -dopcache.jit_buffer_size=8M",
};

impl Runtime {
    pub fn command(&self, flags: &str) -> String {
        let program =
            env::var(format!("PILOTLIGHT_{}", self.name.to_uppercase())).unwrap_or(self.program.into());
        format!("{program} {flags} {}", (self.arguments)())
    }

    /// Starts a scene, which then waits for its line.
    pub fn start(&self, flags: &str, scene: &str) -> Process {
        let mut books =
            Process::spawn(Command::new("sh").args(["-c", &format!("exec {} {scene}", self.command(flags))]));
        books.wait_for_stdout("ready");
        books
    }

    /// Plays a scene under `pilotlight profile`, and gives the samples of the time in which it ran.
    pub fn profile(&self, mut books: Process, arguments: &[&str]) -> Folded {
        let pid = books.pid().to_string();
        let mut profiler =
            start_one_shot(&[&["profile"], arguments, &["-o", "folded", "--pid", &pid]].concat());
        books.send_line("");
        books.wait_for_stdout("done");
        Folded::parse(&profiler.stop(Signal::SIGINT).success().stdout)
    }

    pub fn cpu(&self, scene: &str) -> Folded {
        self.profile(self.start("", scene), &["cpu", "-F", "997"])
    }

    /// Whether a stack has these functions in this order. A method of `Books` is given with a leading dot.
    pub fn has_chain(&self, stack: &FoldedStack, chain: &[&str]) -> bool {
        let mut frames = stack.frames.iter();
        chain.iter().all(|function| frames.any(|frame| self.is(frame, function)))
    }

    pub fn is(&self, frame: &str, function: &str) -> bool {
        let (prefix, name) =
            function.strip_prefix('.').map_or((self.prefixes[1], function), |name| (self.prefixes[0], name));
        // CPython before 3.11 keeps no class with a function's code.
        frame.strip_prefix(prefix) == Some(name)
            || (frame == name && (self.name == "python" || name == self.calls_back))
    }
}

/// Asserts that at least `least` of the samples are as `expected`, and prints the share for the docs.
#[track_caller]
pub fn assert_share(what: &str, profile: &Folded, least: f64, expected: impl Fn(&FoldedStack) -> bool) {
    let share = profile.share(&expected);
    println!("{what}: {:.1}% of {}", 100.0 * share, profile.total());
    assert!(profile.total() >= 100, "{what}: too few samples\n{profile}");
    let others: String = profile.filter(|stack| !expected(stack)).to_string().chars().take(8000).collect();
    assert!(share >= least, "{what}: only {share}; the others:\n{others}");
}

/// The samples of the threads that run the workload, and not of the runtime's compilers and collectors.
pub fn of_workers(profile: &Folded) -> Folded {
    let helpers = [
        "CompileBroker::",
        "WorkerThread::run",
        "GangWorker::",
        "VMThread::",
        "WatcherThread::",
        "ConcurrentGCThread::",
        "PlatformWorkerThread",
    ];
    profile
        .filter(|stack| !stack.frames.iter().any(|frame| helpers.iter().any(|helper| frame.contains(helper))))
}
