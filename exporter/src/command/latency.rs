//! `pilotlight latency`.

use super::oneshot::{Run, RunArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    Run::start(&args.run, |_| {})?.wait("latency").map(drop)
}
