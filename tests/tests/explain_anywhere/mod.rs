//! Each cause of loss, staged for real. An exporter with the default config must name it first.
//!
//! `PILOTLIGHT_EXPLAIN_RUNS=20` repeats the scenes and asks for 95%; `PILOTLIGHT_EXPLAIN_SCENE` picks some by a part of their name.
//! `PILOTLIGHT_EXPLAIN_RECORD=FOLDER` keeps the data folder there, for the replays in the unit tests.

pub mod network;
pub mod readers;

use std::{
    collections::BTreeMap,
    env, fs,
    path::Path,
    process::Command,
    time::{Duration, SystemTime},
};

use pilotlight_tests::{
    Exporter, NetNamespace, Process, Signal, private_workload, run, run_pilotlight, sh, wait_until,
};
use serde_json::{Value, json};

/// The length of each incident.
pub const SECONDS: u64 = 5;

/// One way to lose packets, in a network namespace of its own.
#[derive(Clone, Copy)]
pub struct Scene {
    pub name: &'static str,
    pub cause: &'static str,
    pub stage: fn(&NetNamespace) -> Truth,
}

/// What the finding must say.
#[derive(Default)]
pub struct Truth {
    /// By the kernel's own counter, if it has one.
    pub packets: Option<f64>,
    pub pid: Option<u32>,
    /// If it is not the scene's own.
    pub netns: Option<&'static str>,
    /// Texts that must be somewhere in it.
    pub mentions: Vec<String>,
}

struct Staged {
    scene: Scene,
    netns: String,
    truth: Truth,
    /// Unix seconds.
    span: [f64; 2],
}

impl Truth {
    pub fn mentioning(self, texts: &[&str]) -> Self {
        Self { mentions: texts.iter().map(|&text| text.to_owned()).collect(), ..self }
    }
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// A command that runs in the namespace, on the second CPU. Senders get the first.
pub fn server(pod: &NetNamespace, program: impl AsRef<Path>) -> Command {
    let mut command = pod.command("taskset");
    command.args(["-c", "1"]).arg(program.as_ref());
    command
}

/// The command that sends `burst` packets or connections at each interval for [`SECONDS`], on this CPU.
pub fn sender(
    cpu: u32,
    kind: &str,
    (address, port): (impl ToString, u16),
    burst: u32,
    interval: Duration,
) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", &cpu.to_string()]).arg(private_workload("paced")).args([kind, &address.to_string()]);
    command.args(
        [port.into(), burst.into(), interval.as_micros() as u64, SECONDS].map(|number| number.to_string()),
    );
    command
}

/// Sends about `rate` packets or connections a second from the first CPU, for [`SECONDS`].
pub fn steadily(kind: &str, pod: &NetNamespace, port: u16, rate: u32) {
    let burst = rate.div_ceil(1000);
    run(&mut sender(0, kind, (pod.inner_address, port), burst, Duration::from_secs(burst.into()) / rate))
        .success();
}

/// Starts a server, and waits until the namespace has a socket on its port.
pub fn listening(pod: &NetNamespace, command: &mut Command, port: u16) -> Process {
    let process = Process::spawn(command);
    wait_until("the server", || pod.sh("ss -Hlntu").contains(&format!(":{port} ")));
    process
}

/// Stages the scenes one after the other, and asks the exporter, its data folder, and the next exporter.
/// `flags` choose whose stacks are taken.
pub fn each_is_named_first(scenes: &[Scene], flags: &[&str]) {
    let runs: usize = env::var("PILOTLIGHT_EXPLAIN_RUNS").map_or(1, |runs| runs.parse().unwrap());
    let scenes = scenes
        .iter()
        .filter(|scene| scene.name.contains(&env::var("PILOTLIGHT_EXPLAIN_SCENE").unwrap_or_default()));
    let folder = tempfile::tempdir().unwrap();
    let (path, mut staged) = (folder.path().to_str().unwrap(), Vec::new());
    let start = || Exporter::start_with("node: node-1", &[flags, &["--data-dir", path]].concat());
    let mut exporter = start();
    for &scene in (0..runs).flat_map(|_| scenes.clone()) {
        let (pod, from) = (NetNamespace::create(), now());
        let truth = (scene.stage)(&pod);
        staged.push(Staged {
            scene,
            netns: truth.netns.unwrap_or(&pod.name).to_owned(),
            truth,
            span: [from, now() + 1.0],
        });
    }
    exporter.await_windows(now() + 1.0);
    let ask = |exporter: &Exporter, [from, until]: [f64; 2]| {
        exporter.get(&format!("/explain?from={from}&until={until}")).ok().json()
    };
    let live: Vec<_> = staged.iter().map(|own| ask(&exporter, own.span)).collect();
    let log = exporter.stop(Signal::SIGTERM).success().stderr;
    if let Ok(kept) = env::var("PILOTLIGHT_EXPLAIN_RECORD") {
        let scene = |own: &Staged| json!({"name": own.scene.name, "cause": own.scene.cause, "netns": own.netns, "mentions": own.truth.mentions});
        sh(&format!("mkdir -p {kept} && cp -r {path}/state.json {path}/windows {kept}"));
        fs::write(
            format!("{kept}/scenes.json"),
            format!("{:#}\n", Value::from_iter(staged.iter().map(scene))),
        )
        .unwrap();
    }
    let stored = run_pilotlight(&["explain", "--data-dir", path, "-o", "json"]).success().json();
    let exporter = start();
    let incidents = exporter.get("/incidents").ok().json();
    let incidents: Vec<_> = incidents["incidents"]
        .as_array()
        .unwrap()
        .iter()
        .rev()
        .map(|own| own["findings"][0].clone())
        .collect();

    let mut right = BTreeMap::<_, usize>::new();
    for (own, live) in staged.iter().zip(&live) {
        let reports = [live, &ask(&exporter, own.span), &json!({"findings": incidents})];
        let whole = [&stored].into_iter().filter(|_| runs == 1);
        let fault = reports
            .into_iter()
            .chain(whole)
            .find_map(|report| own.fault_in(report))
            .or_else(|| own.early_fault_in(&log));
        fault.iter().for_each(|fault| eprintln!("{}: {fault}", own.scene.name));
        *right.entry(own.scene.name).or_default() += usize::from(fault.is_none());
    }
    eprintln!("right, of {runs}: {right:#?}");
    assert!(!right.is_empty() && right.values().all(|&count| count * 100 >= runs * 95));
}

impl Staged {
    /// The log has an incident as soon as a cause is found, which must be the right one already.
    fn early_fault_in(&self, log: &str) -> Option<String> {
        let first = log.lines().find(|line| line.contains(&format!("netns {})", self.netns)))?;
        (!first.contains(&format!("({})", self.scene.cause))).then(|| format!("at first it said {first}"))
    }

    /// Other programs on this machine may lose packets too, so only those of this namespace and time count.
    fn fault_in(&self, report: &Value) -> Option<String> {
        let is_meanwhile = |own: &Value| {
            own["from"].as_f64() < Some(self.span[1]) && own["until"].as_f64() > Some(self.span[0])
        };
        let own = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|own| own["victim"]["netns"] == *self.netns && is_meanwhile(own));
        let Some(first) = own.max_by_key(|finding| finding["packets"].as_u64()) else {
            return Some(format!("no finding (the kernel counted {:?}) in {report}", self.truth.packets));
        };
        let (Truth { packets, pid, mentions, .. }, text) = (&self.truth, first.to_string());
        let number = |name: &str| first[name].as_f64().unwrap();
        let checks = [
            ("cause", first["cause"] == self.scene.cause),
            ("packets", packets.is_none_or(|packets| (number("packets") - packets).abs() <= packets / 50.0)),
            (
                "a sleep at its own socket is blamed",
                self.scene.cause != "reader_blocked" || !text.contains("udp_recvmsg"),
            ),
            ("pid", pid.is_none_or(|pid| first["victim"]["pid"] == pid)),
        ];
        let wrong = checks
            .into_iter()
            .chain(mentions.iter().map(|own| (&**own, text.contains(own))))
            .find(|(_, holds)| !holds);
        wrong.map(|(what, _)| {
            format!("wrong or missing: {what} (the kernel counted {packets:?}) in {first:#}")
        })
    }
}
