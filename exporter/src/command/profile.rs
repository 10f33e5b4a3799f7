//! `pilotlight profile cpu`.

use std::{
    env,
    io::{IsTerminal, stdout},
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::Result;

use super::{
    Usage,
    oneshot::{Run, RunArgs, print},
};
use crate::{
    binary::Elf,
    collect::cpu,
    config::value::Count,
    export::{columns, columns::Column, flamegraph, folded, pprof, report},
    model::{Frame, Module, ModuleKind, Profile, ProfileBuilder, Sample, Stack, text::did_you_mean},
};

#[derive(clap::Subcommand)]
pub enum Kind {
    /// Sample CPU stacks
    Cpu(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// Kernel frames only
    #[arg(short = 'K', long = "kernel-stack", conflicts_with = "user")]
    kernel: bool,
    /// User frames only
    #[arg(short = 'U', long = "user-stack")]
    user: bool,
    /// Samples a second on each CPU
    #[arg(long, short = 'F', value_name = "HZ", default_value = "99")]
    frequency: Count<1, 10_000>,
    /// columns, columns=NAME,..., json, folded, pprof, svg or report
    #[arg(long, short, value_name = "FORMAT", default_value = "columns")]
    output: Format,
    /// Keep only the stacks that pass through this file, and in a report only its functions
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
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

pub fn run(args: Args) -> Result<()> {
    if args.output == Format::Pprof && stdout().is_terminal() {
        return Err(Usage("-o pprof is binary; send it to a file, as in > cpu.pb.gz".into()).into());
    }
    let servers: Vec<_> =
        env::var("DEBUGINFOD_URLS").unwrap_or_default().split_whitespace().map(String::from).collect();
    if args.debuginfod && servers.is_empty() {
        return Err(Usage("--debuginfod needs the servers' URLs in DEBUGINFOD_URLS".into()).into());
    }
    let mut run = Run::start(&args.run, |config| {
        (config.cpu.enabled, config.cpu.frequency) = (true, args.frequency);
        config.cpu.debug_dirs.clone_from(&args.debug_dir);
        config.cpu.debuginfod = if args.debuginfod { servers } else { Vec::new() };
    })?;
    run.wait(&format!("sampling CPU stacks at {} Hz", args.frequency.0))?;
    let window = run.finish()?;

    let in_binary = module_filter(args.binary.as_deref());
    let sampled = window.profile(cpu::PROFILE).map_or(&[][..], |profile| &profile.samples);
    let kept =
        sampled.iter().filter(|sample| sample.stack.frames().iter().any(|frame| in_binary(&frame.module)));
    let samples = kept.filter_map(|sample| args.narrow(sample)).collect::<ProfileBuilder>().into_samples();
    match (samples.is_empty(), sampled.is_empty(), run.target_flags()) {
        (false, ..) => {}
        (_, false, _) => tracing::warn!("no sample had the frames that -K, -U or --binary asks for"),
        (_, _, "") => tracing::warn!("no samples: the target used next to no CPU time"),
        (_, _, flags) => tracing::warn!("no samples: nothing that matched {flags} used the CPU"),
    }
    let period = 1_000_000_000 / u64::from(args.frequency.0);
    let profile = Profile { kind: cpu::PROFILE, start: window.start, end: window.end, period, samples };
    let targets = &run.settings.config.targets;
    let in_kubernetes = env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        || !(targets.pods.is_empty() && targets.namespaces.is_empty())
        || sampled.iter().any(|sample| !sample.labels.get("pod").is_empty());
    match &args.output {
        Format::Columns(chosen) => {
            print(columns::table(&profile, chosen.as_deref().unwrap_or(Column::defaults(in_kubernetes))))
        }
        Format::Json => print(columns::json(&profile)),
        Format::Folded => print(folded::encode(&profile)),
        Format::Pprof => print(pprof::encode(&profile)),
        Format::Svg => print(flamegraph::svg(&profile, "CPU time", run.settings.plan.largest_answer)?),
        Format::Report => print(report::encode(&profile, &in_binary)),
    }
}

impl Args {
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
