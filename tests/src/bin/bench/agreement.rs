//! The ten hottest functions of real applications, by pilotlight and by their languages' own profilers, in the same run.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    env, fs,
    net::{SocketAddr, TcpStream},
    process::Command,
};

use pilotlight_tests::{
    Folded, Process, Signal, cache_dir, checkout, children_of, http, run_pilotlight, sh, start_one_shot,
    wait_until,
};
use serde_json::Value;

const SECONDS: u32 = 30;
const FREQUENCY: &str = "499";

/// Samples by the innermost function of the application.
type Hot = BTreeMap<String, u64>;

pub fn run() {
    let folder = tempfile::tempdir().expect("a folder");
    let scratch = folder.path().display().to_string();
    django(&scratch);
    jetty("Jetty, JFR", "", &scratch);
    jetty(
        "The same with DebugNonSafepoints",
        "-XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints",
        &scratch,
    );
    let compiler = cache_dir().join("typescript/node_modules/typescript/lib/_tsc.js");
    let compile = format!("{0} --noEmit --allowJs --checkJs --target esnext {0}", compiler.display());
    node("TypeScript, --cpu-prof", &compile, &scratch);
    let lookups = checkout().join("tests/bench/applications/lookups.js");
    node("A known answer, --cpu-prof", &format!("--no-turbo-inlining {}", lookups.display()), &scratch);
}

fn serve(command: &str, address: SocketAddr) -> (Process, Process) {
    let folder = checkout().join("tests/bench/applications");
    let server =
        Process::spawn(Command::new("sh").args(["-c", &format!("exec {command}")]).current_dir(folder));
    wait_until("the server", || TcpStream::connect(address).is_ok());
    sh(&format!("wrk -t1 -c2 -d20 http://{address}/"));
    (server, Process::spawn(Command::new("wrk").args(["-t1", "-c2", "-d120", &format!("http://{address}/")])))
}

/// Profiles a process while a shell command runs.
fn beside(pid: u32, peer: &str) -> Folded {
    let mut ours =
        start_one_shot(&["profile", "cpu", "-U", "-F", FREQUENCY, "-o", "folded", "--pid", &pid.to_string()]);
    sh(peer);
    Folded::parse(&ours.stop(Signal::SIGINT).success().stdout)
}

fn sum(samples: impl Iterator<Item = (String, u64)>) -> Hot {
    samples.fold(Hot::new(), |mut hot, (name, count)| {
        *hot.entry(name).or_default() += count;
        hot
    })
}

/// Ours by the innermost frame that `name` knows. Folded stacks do not say which frames are the application's.
fn innermost(ours: &Folded, name: impl Fn(&str) -> Option<String>) -> Hot {
    sum(ours
        .stacks
        .iter()
        .filter_map(|stack| Some((stack.frames.iter().rev().find_map(|frame| name(frame))?, stack.count))))
}

fn django(scratch: &str) {
    let address = http::free_address();
    let (mut server, _load) =
        serve(&format!("env PYTHONDONTWRITEBYTECODE=1 gunicorn --bind {address} shop"), address);
    let worker = children_of(server.pid()).next().expect("a worker");
    // Without `--gil` it also counts the time in which the worker waits for a CPU.
    let spy =
        format!("py-spy record --pid {worker} --gil --nolineno --rate {FREQUENCY} --duration {SECONDS}");
    let ours = beside(worker, &format!("{spy} --format raw --output {scratch}/spy"));
    server.stop(Signal::SIGTERM);
    let text = fs::read_to_string(format!("{scratch}/spy")).expect("py-spy's stacks");
    let theirs = Folded::parse(&text.lines().map(|line| format!("python;{line}\n")).collect::<String>());
    // It gives `name (file)`, without the class.
    let plain = |frame: &str| frame.split(" (").next().unwrap_or_default().to_owned();
    let known = sum(theirs.stacks.iter().flat_map(|stack| &stack.frames).map(|frame| (plain(frame), 1)));
    let name =
        |frame: &str| frame.rsplit('.').next().filter(|own| known.contains_key(*own)).map(String::from);
    compare(
        "Django, py-spy",
        &ours,
        &innermost(&ours, name),
        &innermost(&theirs, |frame| Some(plain(frame))),
    );
}

fn jetty(title: &str, flags: &str, scratch: &str) {
    let (address, java) = (http::free_address(), env::var("PILOTLIGHT_JVM").unwrap_or("java".into()));
    let parts = ["server", "servlet", "security", "http", "io", "util", "util-ajax"]
        .map(|part| format!("/usr/share/java/jetty9-{part}.jar:"));
    let (server, _load) = serve(
        &format!(
            "{java} {flags} -cp {}/usr/share/java/servlet-api.jar Shop.java {}",
            parts.concat(),
            address.port()
        ),
        address,
    );
    let start = format!(
        "jcmd {} JFR.start settings=profile filename={scratch}/shop.jfr duration={SECONDS}s",
        server.pid()
    );
    // Starting it throws compiled code away.
    sh(&format!("jcmd {} JFR.start duration=1s; sleep 15", server.pid()));
    let ours = beside(server.pid(), &format!("{start}; sleep {SECONDS}"));
    let events = sh(&format!(
        "sleep 3; jfr print --json --stack-depth 1 --events jdk.ExecutionSample {scratch}/shop.jfr"
    ));
    let events: Value = serde_json::from_str(&events).expect("JFR's samples");
    let name = |event: &Value| {
        let method = &event["values"]["stackTrace"]["frames"][0]["method"];
        Some((
            format!("{}.{}", method["type"]["name"].as_str()?.replace('/', "."), method["name"].as_str()?),
            1,
        ))
    };
    let theirs = sum(events["recording"]["events"].as_array().expect("a list").iter().filter_map(name));
    // It samples only threads that are running Java code.
    let is_java = |leaf: &str| leaf.contains('.') && !leaf.contains("::") && !leaf.contains("+0x");
    let in_java = ours.filter(|stack| is_java(stack.leaf()));
    compare(title, &ours, &innermost(&in_java, |frame| Some(frame.into())), &theirs);
}

fn node(title: &str, arguments: &str, scratch: &str) {
    let node = env::var("PILOTLIGHT_NODE").unwrap_or("node".into());
    let command =
        format!("{node} --cpu-prof --cpu-prof-dir={scratch} --cpu-prof-name=v8 {arguments} >/dev/null");
    let ours = Folded::parse(
        &run_pilotlight(&["profile", "cpu", "-U", "-F", FREQUENCY, "-o", "folded", "-c", &command])
            .success()
            .stdout,
    );
    let profile: Value =
        serde_json::from_slice(&fs::read(format!("{scratch}/v8")).expect("V8's profile")).expect("JSON");
    let functions =
        profile["nodes"].as_array().expect("a list").iter().filter(|node| node["callFrame"]["url"] != "");
    let name = |node: &Value| {
        node["callFrame"]["functionName"]
            .as_str()
            .map(|own| if own.is_empty() { "(anonymous)" } else { own }.to_owned())
    };
    let theirs = sum(functions.filter_map(|node| Some((name(node)?, node["hitCount"].as_u64()?))));
    // It keeps the collector's time apart, and does not see its own.
    let apart = ["Heap::CollectGarbage", "CpuProfile", "profiler::", "Sampler", "IncrementalMarking"];
    let in_script =
        ours.filter(|stack| !stack.frames.iter().any(|frame| apart.iter().any(|part| frame.contains(part))));
    compare(
        title,
        &ours,
        &innermost(&in_script, |frame| theirs.contains_key(frame).then(|| frame.into())),
        &theirs,
    );
}

fn compare(title: &str, all: &Folded, ours: &Hot, theirs: &Hot) {
    let ten = |hot: &Hot| {
        let mut names: Vec<_> = hot.keys().cloned().collect();
        names.sort_by_key(|name| Reverse(hot[name]));
        names.into_iter().take(10).collect::<Vec<_>>()
    };
    let share = |hot: &Hot, name: &String| {
        100.0 * hot.get(name).copied().unwrap_or(0) as f64 / hot.values().sum::<u64>() as f64
    };
    let (own, other) = (ten(ours), ten(theirs));
    let common = other.iter().filter(|name| own.contains(name)).count();
    let gap = own
        .iter()
        .chain(&other)
        .map(|name| (share(ours, name) - share(theirs, name)).abs())
        .fold(0.0, f64::max);
    let is_flawed = |frame: &String| ["[truncated]", "[python]", "[jvm]", "[node]"].contains(&frame.as_str());
    let sound = 100.0 * all.share(|stack| !stack.frames.iter().any(is_flawed));
    println!(
        "{title}: {common} of the {} hottest in common, at most {gap:.1} points apart; {sound:.1}% whole and named",
        other.len()
    );
    for name in other.iter().chain(own.iter().filter(|name| !other.contains(name))) {
        println!("  {:5.1}% by ours, {:5.1}% by theirs  {name}", share(ours, name), share(theirs, name));
    }
}
