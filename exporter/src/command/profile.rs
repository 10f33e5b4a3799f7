//! `pilotlight profile cpu` and `pilotlight profile offcpu`.

use std::{
    env,
    io::{IsTerminal, stdout},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Result, anyhow};
use clap::builder::PossibleValuesParser;

use super::{
    Usage, log,
    oneshot::{Run, RunArgs, print},
};
use crate::{
    binary::Elf,
    collect::{
        Collector, cpu,
        offcpu::{self, OffCpu},
    },
    config::{
        self, Config,
        value::{Count, Span},
    },
    export::{columns, columns::Column, flamegraph, folded, pprof, report},
    model::{
        Frame, Language, Module, ModuleKind, Profile, ProfileBuilder, ProfileKind, Sample, Stack, Window,
        text::did_you_mean,
    },
};

/// The stacks of the waits that still last may need large symbol tables.
const LAST_STACKS: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub enum Kind {
    /// Sample CPU stacks
    Cpu(CpuArgs),
    /// Take the stacks of threads that wait, weighted by how long they do
    Offcpu(OffCpuArgs),
}

#[derive(clap::Args)]
pub struct CpuArgs {
    /// Samples a second on each CPU
    #[arg(long, short = 'F', value_name = "HZ", default_value = "99")]
    frequency: Count<1, 10_000>,
    #[command(flatten)]
    common: Args,
}

#[derive(clap::Args)]
pub struct OffCpuArgs {
    /// Leave out shorter waits
    #[arg(long, value_name = "TIME", default_value = "1ms")]
    min: Span,
    /// Keep only the waits in these states
    #[arg(long, value_name = "STATES", value_delimiter = ',', value_parser = PossibleValuesParser::new(offcpu::STATES))]
    state: Vec<String>,
    /// Whether to keep the sleep of threads that have nothing to do [default: true with a target, else false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    idle: Option<bool>,
    #[command(flatten)]
    common: Args,
}

#[derive(clap::Args)]
struct Args {
    /// Kernel frames only
    #[arg(short = 'K', long = "kernel-stack", conflicts_with = "user")]
    kernel: bool,
    /// User frames only
    #[arg(short = 'U', long = "user-stack")]
    user: bool,
    /// columns, columns=NAME,..., json, folded, pprof, svg or report
    #[arg(long, short, value_name = "FORMAT", default_value = "columns")]
    output: Format,
    /// Keep only the stacks that pass through this file, and in a report only its functions
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The runtimes whose functions are named: python, jvm, node, ruby, php, or none [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', hide_possible_values = true,
        value_parser = PossibleValuesParser::new(Language::ALL.map(Language::name).into_iter().chain(["none"])))]
    languages: Vec<String>,
    /// Keep the native frames with which those runtimes interpret code and pass calls on
    #[arg(long)]
    dispatch_frames: bool,
    /// A folder to search for debug files
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// Ask the servers in DEBUGINFOD_URLS for missing debug files. Those that arrive late serve the next run
    #[arg(long)]
    debuginfod: bool,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Clone, PartialEq)]
enum Format {
    /// With none named, those that suit the node.
    Columns(Option<Vec<Column>>),
    Json,
    Folded,
    Pprof,
    Svg,
    Report,
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(names) = text.strip_prefix("columns=") {
            return names
                .split(',')
                .map(str::parse)
                .collect::<Result<_, _>>()
                .map(|columns| Self::Columns(Some(columns)));
        }
        let all = [
            ("columns", Self::Columns(None)),
            ("json", Self::Json),
            ("folded", Self::Folded),
            ("pprof", Self::Pprof),
            ("svg", Self::Svg),
            ("report", Self::Report),
        ];
        let names = all.each_ref().map(|(name, _)| *name);
        let found = all.into_iter().find_map(|(name, format)| (name == text).then_some(format));
        found.ok_or_else(|| format!("the formats are {}{}", names.join(", "), did_you_mean(text, names)))
    }
}

pub fn run(kind: Kind) -> Result<()> {
    match kind {
        Kind::Cpu(args) => cpu(&args),
        Kind::Offcpu(args) => off_cpu(&args),
    }
}

fn cpu(&CpuArgs { frequency, ref common }: &CpuArgs) -> Result<()> {
    let mut run = common.start(|config| (config.cpu.enabled, config.cpu.frequency) = (true, frequency))?;
    run.wait(&format!("sampling CPU stacks at {} Hz", frequency.0))?;
    let profile = profile_of(run.finish()?, cpu::PROFILE, 1_000_000_000 / u64::from(frequency.0));
    match (profile.samples.is_empty(), run.target_flags()) {
        (false, _) => {}
        (_, "") => tracing::warn!("no samples: the target used next to no CPU time"),
        (_, flags) => tracing::warn!("no samples: nothing that matched {flags} used the CPU"),
    }
    common.show(&run, profile, "CPU time")
}

fn off_cpu(args: &OffCpuArgs) -> Result<()> {
    let section = config::offcpu::OffCpu { enabled: true, min: args.min };
    section.validate().map_err(|invalid| Usage(format!("--min: {}", invalid.problem)))?;
    let mut run = args.common.start(|config| config.offcpu = section)?;
    run.context.stacks.meet_targets();
    let mut waits = OffCpu::new(run.context.clone());
    waits.commit(run.settings.clone());
    waits.failure().map_or(Ok(()), |failure| Err(anyhow!(failure)))?;
    run.count_as_passed(waits.watched_for());
    run.wait(&format!("timing waits of {} or more", args.min))?;
    waits.finish(LAST_STACKS);
    for (reason, count) in waits.lost().into_iter().filter(|(_, count)| *count > 0) {
        tracing::warn!("{count} waits were lost ({})", reason.replace('_', " "));
    }

    let mut profile = profile_of(run.finish()?, offcpu::PROFILE, 1);
    let was_empty = profile.samples.is_empty();
    profile.samples.retain(|sample| {
        args.state.is_empty() || args.state.iter().any(|state| state == sample.labels.get("state"))
    });
    let keeps_idle = args.idle.unwrap_or(!run.settings.config.targets.is_empty());
    let idle =
        profile.samples.extract_if(.., |sample| !keeps_idle && !sample.labels.get("idle").is_empty()).count();
    if idle > 0 && args.idle.is_none() {
        log::notice(format_args!(
            "{idle} stacks of threads that had nothing to do are left out; --idle keeps them"
        ));
    }
    if was_empty {
        tracing::warn!("no waits of {} or more were seen", args.min);
    } else if profile.samples.is_empty() {
        tracing::warn!("all waits were idle, or in other states than those of --state");
    }
    args.common.show(&run, profile, "Off-CPU time")
}

fn profile_of(window: Window, kind: ProfileKind, period: u64) -> Profile {
    let samples = window
        .profiles
        .into_iter()
        .filter(|profile| profile.kind == kind)
        .flat_map(|profile| profile.samples);
    Profile { kind, start: window.start, end: window.end, period, samples: samples.collect() }
}

impl Args {
    fn start(&self, adjust: impl FnOnce(&mut Config)) -> Result<Run> {
        if self.output == Format::Pprof && stdout().is_terminal() {
            return Err(Usage("-o pprof is binary; send it to a file, as in > cpu.pb.gz".into()).into());
        }
        let servers: Vec<_> =
            env::var("DEBUGINFOD_URLS").unwrap_or_default().split_whitespace().map(String::from).collect();
        if self.debuginfod && servers.is_empty() {
            return Err(Usage("--debuginfod needs the servers' URLs in DEBUGINFOD_URLS".into()).into());
        }
        Run::start(&self.run, |config| {
            config.cpu.debug_dirs.clone_from(&self.debug_dir);
            config.cpu.debuginfod = if self.debuginfod { servers } else { Vec::new() };
            config.cpu.runtimes.retain(|own| {
                self.languages.is_empty() || self.languages.iter().any(|name| name == own.name())
            });
            config.cpu.dispatch_frames = self.dispatch_frames;
            adjust(config);
        })
    }

    fn show(&self, run: &Run, all: Profile, title: &str) -> Result<()> {
        let in_binary = module_filter(self.binary.as_deref());
        let kept = all
            .samples
            .iter()
            .filter(|sample| sample.stack.frames().iter().any(|frame| in_binary(&frame.module)));
        let samples =
            kept.filter_map(|sample| self.narrow(sample)).collect::<ProfileBuilder>().into_samples();
        if samples.is_empty() && !all.samples.is_empty() {
            tracing::warn!("no sample had the frames that -K, -U or --binary asks for");
        }
        let targets = &run.settings.config.targets;
        let in_kubernetes = env::var_os("KUBERNETES_SERVICE_HOST").is_some()
            || !(targets.pods.is_empty() && targets.namespaces.is_empty())
            || all.samples.iter().any(|sample| !sample.labels.get("pod").is_empty());
        let profile = Profile { samples, ..all };
        match &self.output {
            Format::Columns(chosen) => {
                let defaults = Column::defaults(in_kubernetes, profile.kind);
                print(columns::table(&profile, chosen.as_deref().unwrap_or(&defaults)))
            }
            Format::Json => print(columns::json(&profile)),
            Format::Folded => print(folded::encode(&profile)),
            Format::Pprof => print(pprof::encode(&profile)),
            Format::Svg => print(flamegraph::svg(
                &profile,
                title,
                &run.settings.node,
                "",
                run.settings.plan.largest_answer,
            )?),
            Format::Report => print(report::encode(&profile, &in_binary)),
        }
    }

    /// The frames that `-K` or `-U` leave; `None` if there are none.
    fn narrow(&self, sample: &Sample) -> Option<Sample> {
        let wanted = |frame: &Frame| if frame.is_kernel() { !self.user } else { !self.kernel };
        let stack: Stack = sample.stack.frames().iter().filter(|frame| wanted(frame)).cloned().collect();
        let has_code = stack.frames().iter().any(|frame| frame.module.kind != ModuleKind::Marker);
        (has_code || !(self.user || self.kernel)).then(|| Sample { stack, ..sample.clone() })
    }
}

/// A file matches by its path, its name or, where it can be read from here, its build ID.
fn module_filter(binary: Option<&Path>) -> impl Fn(&Module) -> bool {
    let build_id = binary
        .and_then(|path| Elf::open(path).ok())
        .map(|elf| elf.build_id.clone())
        .filter(|id| !id.is_empty());
    let resolved = binary.and_then(|path| path.canonicalize().ok());
    move |module| {
        let path = Path::new(&module.path);
        binary.is_none_or(|binary| {
            path.ends_with(binary)
                || resolved.as_deref() == Some(path)
                || build_id.as_ref() == Some(&module.build_id)
        })
    }
}
