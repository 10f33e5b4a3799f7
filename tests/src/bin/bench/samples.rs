//! The cost of a stack sample, beside lightswitch, on xz, Python and Node.

use std::{process::Command, thread, time::Duration};

use pilotlight_tests::{Exporter, Process, workload};

use crate::{
    Figures,
    hooks::with_tracefs,
    rounds,
    usage::{Usage, cpu_seconds, time_bpf_programs},
};

const FREQUENCY: u32 = 97;
const WARM_UP: Duration = Duration::from_secs(12);
const MEASURED: Duration = Duration::from_secs(20);
const XZ: &str = "xz -T1 -3 </dev/urandom >/dev/null";
const PYTHON: &str = r#"/usr/bin/python3 -c "import json, re
while True: re.findall('[a-z]+', json.dumps([str(i) for i in range(999)]))""#;
const NODE: &str =
    "node -e 'for (;;) JSON.stringify(Array.from({length: 3000}, (_, i) => i * Math.random()).sort())'";
const RUBY: &str =
    "/usr/bin/ruby -rjson -e 'loop { JSON.generate((1..999).map(&:to_s)).scan(/[0-9]+/).sort }'";
const PHP: &str = r#"/usr/bin/php -r 'for (;;) preg_match_all("/[0-9]+/", json_encode(array_map(fn($i) => "$i", range(1, 999))));'"#;

/// Programs that between them fill two cores.
pub struct Mix(Vec<Process>);

impl Mix {
    pub fn start() -> Self {
        Self::of(&[XZ, PYTHON, NODE])
    }

    pub fn runtimes() -> Self {
        Self::of(&[
            PYTHON,
            &format!("java -cp {} Chain 99999999", workload("chain_java").display()),
            NODE,
            RUBY,
            PHP,
        ])
    }

    pub fn native() -> Self {
        Self::of(&[
            XZ,
            "gzip -9 </dev/urandom >/dev/null",
            &format!("{} 99999999", workload("chain_cpp").display()),
        ])
    }

    fn of(commands: &[&str]) -> Self {
        let start = |command| Process::spawn(Command::new("sh").args(["-c", &format!("exec {command}")]));
        let mix = Self(commands.iter().map(start).collect());
        thread::sleep(Duration::from_secs(1));
        mix
    }

    /// `flag` once for each program.
    pub fn flags(&self, flag: &str) -> Vec<String> {
        self.0.iter().map(|program| format!("{flag}={}", program.pid())).collect()
    }

    /// The exporter, with the programs as its targets.
    pub fn exporter(&self, config: &str) -> Exporter {
        Exporter::start_with(config, &self.flags("--pid").iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn cpu_seconds(&self) -> f64 {
        self.0.iter().map(|program| cpu_seconds(program.pid())).sum()
    }
}

#[derive(Default)]
struct Costs {
    bpf: Figures,
    process: Figures,
    both: Figures,
    memory: Figures,
    peak: Figures,
}

impl Costs {
    /// Both profilers are charged for the samples that the programs' CPU time calls for.
    fn measure(&mut self, mix: &Mix, profiler: u32) {
        thread::sleep(WARM_UP);
        let (usage, worked) = (Usage::of(profiler), mix.cpu_seconds());
        thread::sleep(MEASURED);
        let (usage, worked) = (Usage::of(profiler).since(usage), mix.cpu_seconds() - worked);
        let per_sample = |seconds: f64| seconds * 1e6 / (worked * f64::from(FREQUENCY));
        self.bpf.0.push(per_sample(usage.bpf));
        self.process.0.push(per_sample(usage.process));
        self.both.0.push(per_sample(usage.cpu()));
        self.memory.0.push(usage.anonymous + usage.maps);
        self.peak.0.push(usage.peak);
    }

    fn print(&self, name: &str) {
        println!("{name:12} {:.1} µs in BPF, {:.1} µs outside", self.bpf, self.process);
        println!("{:12} {:.1} MiB anonymous and maps, {:.1} MiB peak RSS", "", self.memory, self.peak);
    }
}

pub fn run() {
    let (mix, _timing, scratch) = (Mix::start(), time_bpf_programs(), tempfile::tempdir().expect("a folder"));
    let (mut ours, mut theirs, mut whole) = (Costs::default(), Costs::default(), Figures::default());
    for _ in 0..rounds(3) {
        let exporter = mix.exporter(&format!(
            "cpu: {{frequency: {FREQUENCY}}}\ndefault_probes: false\ndrops: {{enabled: false}}"
        ));
        ours.measure(&mix, exporter.process.pid());
        let samples = |labels| exporter.metrics().sum("pilotlight_cpu_samples_total", labels);
        whole.0.push(100.0 * samples(&[("stack", "complete")]) / samples(&[]));
        drop(exporter);

        let mut command = with_tracefs("lightswitch");
        command.args(mix.flags("--pids")).args([
            "--sample-freq",
            &FREQUENCY.to_string(),
            "--duration",
            "300",
        ]);
        let lightswitch = Process::spawn(
            command.args(["--sender", "none", "--cache-dir-base"]).arg(scratch.path()).current_dir(&scratch),
        );
        theirs.measure(&mix, lightswitch.pid());
    }
    ours.print("pilotlight");
    theirs.print("lightswitch");
    println!("CPU a sample / lightswitch  {}, aim 0.4", ours.both.over(&theirs.both));
    println!("memory / lightswitch        {}, aim 0.4", ours.memory.over(&theirs.memory));
    println!("stacks that reach the root  {whole:.2} %, aim 99");
}
