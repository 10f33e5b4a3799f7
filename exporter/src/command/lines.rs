//! `pilotlight lines`.

use std::{env, path::PathBuf};

use anyhow::Result;

use super::{
    log,
    oneshot::{Run, RunArgs, print, while_ticking},
};
use crate::{
    collect::lines::{Graph, Search, Session, Target, TimedFunction, add_source_text},
    export::lines,
    host::Host,
    net,
    symbols::debuginfod,
};

#[derive(clap::Args)]
pub struct Args {
    /// kernel, module:NAME, or the name or path of a program or library
    target: Target,
    /// The function; NAME@ADDRESS picks one of several with that name
    function: String,
    /// The debug file that holds the line tables, or a folder to search by build ID and debuglink
    #[arg(long, value_name = "PATH")]
    debuginfo: Option<PathBuf>,
    /// A debuginfod server to ask for the debug file [default: those in DEBUGINFOD_URLS]
    #[arg(long, value_name = "URL")]
    debuginfod: Vec<String>,
    /// A folder that holds the source files, if they are not where they were compiled
    #[arg(long, value_name = "DIR")]
    source: Vec<PathBuf>,
    /// Report by basic block even if there are line tables
    #[arg(long)]
    blocks: bool,
    /// Print the lines that can be probed, and time nothing
    #[arg(long)]
    list: bool,
    /// The format of the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
}

pub fn run(args: Args) -> Result<()> {
    let mut servers = args.debuginfod;
    if servers.is_empty() {
        servers.extend(env::var("DEBUGINFOD_URLS").unwrap_or_default().split_whitespace().map(String::from));
    }
    let download = |build_id: &str| {
        debuginfod::download(build_id, &servers, net::download).unwrap_or_else(|error| {
            log::notice(format_args!("no debug file from debuginfod: {error:#}"));
            None
        })
    };
    let search = Search {
        host: &Host::own(),
        pid: args.run.pid(),
        given: args.debuginfo,
        download: &download,
        blocks_only: args.blocks,
    };
    let function = TimedFunction::find(&args.target, &args.function, &search)?;
    function.warnings.iter().for_each(log::notice);
    let graph = Graph::of(function)?;
    if !graph.has_lines() && !args.blocks {
        log::notice("no line tables, so the report is by basic block; --debuginfo names a debug file");
    }
    let show = |mut report| {
        add_source_text(&mut report, &args.source);
        print(match args.output {
            Format::Text if args.list => lines::listing(&report),
            Format::Text => lines::text(&report),
            Format::Json => lines::json(&report),
            Format::Dot => lines::dot(&report),
        })
    };
    let outline = graph.outline();
    if args.list {
        return show(outline);
    }
    let mut run = Run::start(&args.run, |_| {})?;
    let mut session = Session::start(&run.context, graph)?;
    let doing = format!("timing {} with {} probes", outline.function, session.probes());
    while_ticking(|| session.tick(), || run.wait(&doing))?;
    // For the warning about processes that began since the last tick.
    session.tick();
    show(session.finish())
}
