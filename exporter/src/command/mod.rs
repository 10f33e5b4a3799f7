//! The command line. Wiring only.

mod events;
mod latency;
mod lines;
pub mod oneshot;

use std::{fmt, process::ExitCode};

use clap::Parser;

use crate::config::ConfigError;

#[derive(Parser)]
#[command(name = "pilotlight", version, about)]
enum Command {
    /// Time the calls of one function, and print a histogram
    Latency(latency::Args),
    /// Time each source line of one function, and print its control-flow graph
    Lines(lines::Args),
    /// Count kernel tracepoints
    Events(events::Args),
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
    let result = match Command::parse() {
        Command::Latency(args) => latency::run(args),
        Command::Lines(args) => lines::run(args),
        Command::Events(args) => events::run(args),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("pilotlight: {error:#}");
    ExitCode::from(if error.is::<Usage>() || error.is::<ConfigError>() { 2 } else { 1 })
}
