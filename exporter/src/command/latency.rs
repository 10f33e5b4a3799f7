//! `pilotlight latency`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use super::{
    Usage, log,
    oneshot::{Run, RunArgs, print, while_ticking},
};
use crate::{
    collect::{
        Collector,
        probes::{PROFILE, Probes},
    },
    config::{
        probes::{Key, Mechanism, Probe},
        value::{Count, Span},
    },
    export::latency::Report,
};

#[derive(clap::Args)]
pub struct Args {
    /// A kernel function, or one of --binary; C++, Rust and Go functions go by their readable names
    function: String,
    /// The program or library that has the function, on the host or in any container
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The kernel module that has the function
    #[arg(long, value_name = "NAME", conflicts_with = "binary")]
    module: Option<String>,
    /// Split by cpu, comm, pod, or an argument such as 'file->f_mode'
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    by: Vec<Key>,
    /// Past this many, the values of --by fold into one histogram
    #[arg(long, value_name = "N", default_value = "64")]
    max_series: Count<1, 10_000>,
    /// Also print the stacks of calls that take longer, such as 1ms
    #[arg(long, value_name = "TIME")]
    slow: Option<Span>,
    /// How to attach to a kernel function
    #[arg(long, value_enum, default_value_t)]
    mechanism: Mechanism,
    /// The format
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Args {
    fn probe(&self) -> Result<Probe> {
        // A name alone that is no file here is searched for, as in the config.
        let is_path = |binary: &PathBuf| binary.exists() || binary.components().count() > 1;
        let resolve =
            |binary: &PathBuf| if is_path(binary) { std::path::absolute(binary) } else { Ok(binary.clone()) };
        let probe = Probe {
            module: self.module.clone(),
            binary: self.binary.as_ref().map(resolve).transpose()?,
            mechanism: self.mechanism,
            slow: self.slow,
            by: self.by.clone(),
            max_series: self.max_series,
            ..Probe::of(&self.function)
        };
        probe.validate().map_err(|invalid| Usage(format!("{}: {}", invalid.key, invalid.problem)))?;
        Ok(probe)
    }
}

pub fn run(args: Args) -> Result<()> {
    let settings = args.probe()?;
    let mut run = Run::start(&args.run, |config| {
        // The CPU samples show where a slow call's time went.
        config.cpu.enabled = args.slow.is_some();
        (config.default_probes, config.probes) = (false, vec![settings]);
    })?;
    let mut probes = Probes::new(run.context.clone());
    probes.apply(probes.prepare(&run.settings)?, |_| {});
    let condition = probes.probes().first().context("no probe was started")?.condition();
    let symbols = condition.symbols.map_err(|down| anyhow!("{}: {down}", args.function))?;
    condition.warnings.iter().for_each(log::notice);

    let elapsed = while_ticking(
        || probes.tick(),
        || run.wait(&format!("timing {} by {}", args.function, condition.mechanism)),
    )?;
    let probe = &mut probes.probes()[0];
    probe.stop();
    let (totals, window) = (probe.totals(), run.finish()?);
    if totals.is_estimate {
        log::notice("the calls cost more than --cpu-per-core allows, so these counts are estimates");
    }
    let report = Report {
        function: &args.function,
        symbols: &symbols,
        mechanism: condition.mechanism,
        elapsed,
        calls: totals.calls,
        estimated: totals.is_estimate,
        lost: &totals.lost.by_reason(),
        total: &totals.all,
        longest: &totals.longest(),
        series: &totals.histograms(),
        slow: window.profile(PROFILE),
    };
    print(match args.output {
        Format::Text => report.text(),
        Format::Json => format!("{:#}\n", report.json()),
    })
}
