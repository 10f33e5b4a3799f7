//! The command line. Wiring only.

mod check;
mod child;
mod counts;
mod drops;
mod engine;
mod events;
mod explain;
mod latency;
mod lines;
mod log;
mod node;
mod oneshot;
mod profile;
mod serve;
mod targets;
mod tasks;
mod tethered;
mod trace;
mod view;

use std::{fmt, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::{
    collect::events::Mistake,
    config::{self, ConfigError},
    files,
};

/// A continuous profiling exporter: CPU stacks, function latencies and packet drops
#[derive(Parser)]
#[command(name = "pilotlight", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The least severe messages to log: error, warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", help_heading = "Logging")]
    log_level: tracing::Level,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the exporter
    Serve(serve::Args),
    /// Validate a config, and say what this kernel and these privileges allow
    Check(check::Args),
    /// Say who lost packets, why, and what to do
    Explain(explain::Args),
    /// Serve the page and the profiles of an incident's bundle or a data folder
    View(view::Args),
    /// Count dropped packets, by reason, place and owner
    Drops(drops::Args),
    /// Take one profile
    #[command(subcommand)]
    Profile(profile::Kind),
    /// Time the calls of one function, and print a histogram
    Latency(latency::Args),
    /// Time each source line of one function, and print its control-flow graph
    Lines(lines::Args),
    /// Count kernel tracepoints
    Events(events::Args),
    /// Print each event with its fields, and each system call with its result
    Trace(trace::Args),
    /// Show the CPU time, delays and storage I/O of each process or pod
    Tasks(tasks::Args),
    /// Print the JSON schema of the config
    Schema,
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Tethered(tethered::Args),
    #[command(hide = true)]
    Held(child::Args),
    #[command(hide = true, name = files::SUBCOMMAND)]
    Reader,
}

/// A mistake on the command line that clap cannot see. The process exits with 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    log::start(cli.log_level);
    let result = match cli.command {
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args),
        Command::Explain(args) => explain::run(args),
        Command::View(args) => view::run(args),
        Command::Drops(args) => drops::run(args),
        Command::Profile(kind) => profile::run(kind),
        Command::Tasks(args) => tasks::run(args),
        Command::Latency(args) => latency::run(args),
        Command::Lines(args) => lines::run(args),
        Command::Events(args) => events::run(args),
        Command::Trace(args) => trace::run(args),
        Command::Schema => oneshot::print(config::schema()),
        Command::Completions { shell } => completions(shell),
        Command::Tethered(args) => tethered::run(args),
        Command::Held(args) => child::run(args),
        Command::Reader => files::serve(),
    };
    let result = result.inspect_err(|error| log::notice(format_args!("{error:#}")));
    log::flush();
    let Err(error) = result else { return ExitCode::SUCCESS };
    ExitCode::from(if error.is::<Usage>() || error.is::<Mistake>() || error.is::<ConfigError>() {
        2
    } else {
        1
    })
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pilotlight", &mut script);
    oneshot::print(script)
}
