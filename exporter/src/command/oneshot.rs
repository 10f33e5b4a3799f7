//! What the one-shot commands share: targets, when to stop, and the CPU limit.

use std::{sync::Arc, time::Duration};

use anyhow::Result;

use crate::{collect::Context, config::Config, model::Window};

/// The flags of every one-shot command: the target filters, `--timeout`, `-c`, `--all`, `--cpu-per-core`.
#[derive(clap::Args)]
pub struct RunArgs {}

/// One run of a one-shot command.
pub struct Run {
    pub context: Arc<Context>,
    /// The settings of this run: its targets and limits, with CPU sampling off unless adjusted.
    pub config: Config,
}

impl Run {
    /// Checks privileges, and sets up the filters, the budget and the stack pipeline.
    pub fn start(_args: &RunArgs, _adjust: impl FnOnce(&mut Config)) -> Result<Self> {
        anyhow::bail!("not wired yet")
    }

    /// Call once attached. Says `pilotlight: running: {doing}`, starts the `-c` command, and shows
    /// progress until that ends, the timeout passes or Ctrl-C is pressed. Returns the time taken.
    pub fn wait(&mut self, _doing: &str) -> Result<Duration> {
        anyhow::bail!("not wired yet")
    }

    /// The stacks of the run, as one window. Call it before dropping their sources.
    pub fn finish(&mut self) -> Result<Window> {
        anyhow::bail!("not wired yet")
    }
}

/// Writes a result to standard output. A reader that has gone away is no error.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    use std::io::{ErrorKind, Write, stdout};
    match stdout().write_all(bytes.as_ref()).and_then(|()| stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
