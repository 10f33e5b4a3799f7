//! Runs a one-shot command for `kubectl pilotlight`, which has only `kubectl attach` to steer it.
//!
//! The first line of input starts the command, so none of its output precedes the attachment. A
//! second line stands for Ctrl-C, and so does the end of input: a lost client leaves nothing running.

use std::ffi::OsString;
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// The command and its flags
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let (sender, lines) = mpsc::sync_channel(0);
    thread::spawn(move || {
        let mut input = io::stdin().lines().map_while(Result::ok);
        input.try_for_each(|_| sender.send(()))
    });
    lines.recv_timeout(ATTACH_TIMEOUT).context("no client attached")?;

    let mut child = Command::new(env::current_exe()?).args(args.command).stdin(Stdio::null()).spawn()?;
    let pid = Pid::from_raw(child.id() as i32);
    thread::spawn(move || {
        let _ = lines.recv();
        kill(pid, Signal::SIGINT)
    });
    process::exit(child.wait()?.code().unwrap_or(1))
}
