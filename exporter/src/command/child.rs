//! The command of `-c`. It is started stopped, so that it is a target before its first instruction.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{self, Command, ExitStatus},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::{
        prctl::set_pdeathsig,
        signal::{Signal, kill, raise},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

use super::Usage;
use crate::{host::Host, model::Labels};

/// A command with any of these is given to the shell.
const SHELL_SYNTAX: &str = "|&;<>()$`*?[~\n";

/// A command that waits to be released. Dropping it ends the command.
pub struct Held {
    child: process::Child,
    released: bool,
    /// The file that it will run.
    pub program: PathBuf,
}

impl Held {
    pub fn spawn(command: &str) -> Result<Self> {
        let words = shlex::split(command).filter(|words| !words.is_empty());
        let words = words.ok_or_else(|| Usage(format!("-c {command:?}: empty, or a quote is not closed")))?;
        let needs_shell = command.contains(|c| SHELL_SYNTAX.contains(c)) || words[0].contains('=');
        let words = if needs_shell { vec!["/bin/sh".into(), "-c".into(), command.into()] } else { words };
        let program = find(&words[0]).with_context(|| format!("-c: {}: no such program", words[0]))?;
        // Standard output is kept for the result.
        let child = Command::new(Host::own().proc("self/exe"))
            .args(["held", "--"])
            .args(words)
            .stdout(io::stderr())
            .spawn();
        let held = Self { child: child.context("cannot start the command")?, released: false, program };
        let state = waitpid(held.id(), Some(WaitPidFlag::WUNTRACED))?;
        ensure!(matches!(state, WaitStatus::Stopped(..)), "cannot start the command");
        Ok(held)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Whether a stack is of pilotlight's own code, in the moment before the command took its place.
    pub fn stood_in(&self, labels: &Labels) -> bool {
        labels.get("comm") == "exe"
            && labels.get("pid").parse() == Ok(self.pid())
            && !self.program.ends_with("exe")
    }

    pub fn release(&mut self) -> Result<()> {
        self.released = true;
        Ok(kill(self.id(), Signal::SIGCONT)?)
    }

    /// How the command ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.pid() as i32)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.status().is_none() {
            let _ = kill(self.id(), if self.released { Signal::SIGTERM } else { Signal::SIGKILL });
        }
    }
}

/// The file that `execvp` would run.
fn find(program: &str) -> Option<PathBuf> {
    let path = if program.contains('/') {
        ".".into()
    } else {
        env::var_os("PATH").unwrap_or("/bin:/usr/bin".into())
    };
    env::split_paths(&path)
        .map(|folder| folder.join(program))
        .find(|file| file.is_file())
        .and_then(|file| std::path::absolute(file).ok())
}

/// The arguments of the hidden subcommand that stands in for the command until it is released.
#[derive(clap::Args)]
pub struct Args {
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    set_pdeathsig(Signal::SIGKILL)?;
    raise(Signal::SIGSTOP)?;
    set_pdeathsig(None)?;
    let error = Command::new(&args.command[0]).args(&args.command[1..]).exec();
    Err(error).with_context(|| format!("cannot run {}", args.command[0].display()))
}
