//! `pilotlight latency`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use super::{
    Usage, log,
    oneshot::{Run, RunArgs, print, while_ticking},
};
use crate::{
    binary::Elf,
    collect::{
        Collector,
        probes::{PROFILE, Probes, points::usdt_sites, roots::Roots},
    },
    config::{
        probes::{Join, Key, Mechanism, Point, Probe, Usdt},
        value::{Count, Span},
    },
    export::{latency::Report, usdt},
    host::Host,
};

#[derive(clap::Args)]
pub struct Args {
    /// A kernel function, or one of --binary; C++, Rust and Go functions go by their readable names. It may be a glob
    #[arg(required_unless_present_any = ["usdt", "from", "list"], conflicts_with_all = ["usdt", "from", "list"])]
    function: Option<String>,
    /// A USDT site of --binary or --pid. One with a partner, as query__start has query__done, is timed up to that
    #[arg(long, value_name = "PROVIDER:NAME", conflicts_with = "from")]
    usdt: Option<Usdt>,
    /// Time a span from here: a function, kernel:FUNCTION, CATEGORY:TRACEPOINT or usdt:PROVIDER:NAME
    #[arg(long, value_name = "POINT", requires = "to")]
    from: Option<Point>,
    /// Where the span ends
    #[arg(long, value_name = "POINT", requires = "from")]
    to: Option<Point>,
    /// The fields or arguments that join the two points, as in dev,sector or arg0=arg1 [default: the thread]
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    key: Vec<Join>,
    /// Print the USDT sites of --binary or --pid, or those that --usdt matches, and time nothing
    #[arg(long, conflicts_with = "from")]
    list: bool,
    /// The program or library that has the function, on the host or in any container
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The kernel module that has the function
    #[arg(long, value_name = "NAME", conflicts_with = "binary")]
    module: Option<String>,
    /// Split by cpu, comm, pod, retval, or an argument such as arg0, arg1:string or 'file->f_mode'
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
    /// `--binary`; or for USDT sites, the program of `--pid`.
    fn binary(&self) -> Result<Option<PathBuf>> {
        let is_usdt = |point: &Option<Point>| matches!(point, Some(Point::Usdt(_)));
        let needs_one = self.list || self.usdt.is_some() || is_usdt(&self.from) || is_usdt(&self.to);
        let of_process =
            self.run.pid().filter(|_| needs_one).map(|pid| Host::own().proc(format_args!("{pid}/exe")));
        // A name alone that is no file here is searched for, as in the config.
        let is_path = |binary: &PathBuf| binary.is_file() || binary.components().count() > 1;
        let resolve =
            |binary: PathBuf| if is_path(&binary) { std::path::absolute(binary) } else { Ok(binary) };
        Ok(self.binary.clone().or(of_process).map(resolve).transpose()?)
    }

    fn probe(&self) -> Result<Probe> {
        let probe = Probe {
            from: self.from.clone(),
            to: self.to.clone(),
            key: self.key.clone(),
            usdt: self.usdt.clone(),
            module: self.module.clone(),
            binary: self.binary()?,
            mechanism: self.mechanism,
            slow: self.slow,
            by: self.by.clone(),
            max_series: self.max_series,
            ..Probe::of(self.function.as_deref().unwrap_or_default())
        };
        probe.validate().map_err(|invalid| Usage(format!("{}: {}", invalid.key, invalid.problem)))?;
        Ok(probe)
    }
}

fn list(args: &Args) -> Result<()> {
    let binary = args.binary()?.ok_or(Usage("--list needs --binary or --pid".into()))?;
    let found = Roots::new(&Host::own()).nearest(&binary, args.run.pid());
    let file =
        found.with_context(|| format!("{} is not on the host or in any container", binary.display()))?;
    let all = Elf::from_file(file.located.open()?)
        .and_then(|elf| elf.usdt_sites())
        .with_context(|| file.path.display().to_string())?;
    let chosen = usdt_sites(&all, args.usdt.as_ref().unwrap_or(&Usdt { provider: None, name: "*".into() }));
    if chosen.is_empty() {
        log::notice(format_args!(
            "{} has no {}USDT sites",
            file.path.display(),
            if all.is_empty() { "" } else { "such " }
        ));
    }
    let sites = chosen.iter().map(|site| usdt::Site {
        provider: &site.provider,
        name: &site.name,
        address: site.address,
        has_semaphore: site.semaphore != 0,
        arguments: &site.arguments,
    });
    print(match args.output {
        Format::Text => usdt::table(sites),
        Format::Json => format!("{:#}\n", usdt::json(sites)),
    })
}

pub fn run(args: Args) -> Result<()> {
    if args.list {
        return list(&args);
    }
    let settings = args.probe()?;
    let subject = settings.subject();
    let mut run = Run::start(&args.run, |config| {
        // The CPU samples show where a slow call's time went.
        config.cpu.enabled = args.slow.is_some();
        (config.default_probes, config.probes) = (false, vec![settings]);
    })?;
    let mut probes = Probes::new(run.context.clone());
    probes.apply(probes.prepare(&run.settings)?, |_| {});
    let condition = probes.probes().first().context("no probe was started")?.condition();
    let symbols = condition.symbols.map_err(|down| anyhow!("{subject}: {down}"))?;
    condition.warnings.iter().for_each(log::notice);

    let elapsed = while_ticking(
        || probes.tick(),
        || run.wait(&format!("timing {subject} by {}", condition.mechanism)),
    )?;
    let probe = &mut probes.probes()[0];
    let warnings = probe.last_warnings();
    probe.stop();
    let (totals, window) = (probe.totals(), run.finish()?);
    if totals.is_estimate {
        log::notice("the calls cost more than --cpu-per-core allows, so these counts are estimates");
    }
    totals.partial_warning().iter().for_each(log::notice);
    let report = Report {
        function: &subject,
        symbols: &symbols,
        mechanism: condition.mechanism,
        elapsed,
        calls: totals.calls,
        in_progress: totals.in_progress,
        is_split: !args.by.is_empty(),
        partial: (totals.partial, totals.partial_share()),
        estimated: totals.is_estimate,
        warnings: &warnings,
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
