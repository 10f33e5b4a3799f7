//! What the one-shot commands share: targets, when to stop, and the CPU limit.

use std::{
    env,
    io::{ErrorKind, Write, stdout},
    mem,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context as _, Result, bail};
use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use super::{
    child::Held,
    engine::{self, Engine},
    log,
    targets::TargetArgs,
};
use crate::{
    collect::{Context, Registration, Settings, cpu::Cpu, register, targets::Targets},
    config::{
        Config,
        value::{Count, Share, Size, Span},
    },
    model::{Value, Window},
};

/// Somebody is waiting for the answer, and large line tables are worth their memory.
const MEMORY: Size = Size(1 << 30);
/// The whole run is one window.
const LONGEST_RUN: Span = Span::seconds(365 * 24 * 3600);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// The flags of every one-shot command.
#[derive(clap::Args)]
pub struct RunArgs {
    /// Stop after this many seconds, or a duration such as 2m [default: run until Ctrl-C]
    #[arg(long, short = 't', value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Run a command and stop when it ends. With no other target, it and its children are the target
    #[arg(short = 'c', long, value_name = "COMMAND")]
    command: Option<String>,
    /// With -c, watch the whole machine, as when a kernel thread does the command's work
    #[arg(long, conflicts_with_all = ["pid", "comm", "cgroup", "namespace", "podname", "containername"])]
    all: bool,
    /// The most of any one CPU that the hooks may cost, or `off`
    #[arg(long, value_name = "SHARE", default_value = "50%")]
    cpu_per_core: Share,
    #[command(flatten)]
    targets: TargetArgs,
}

impl RunArgs {
    /// Whether any is given that says what to watch, or for how long.
    pub fn is_given(&self) -> bool {
        self.timeout.is_some() || self.command.is_some() || self.all || !self.targets.describe().is_empty()
    }

    /// The first `--pid`.
    pub fn pid(&self) -> Option<u32> {
        self.targets.first_pid()
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(seconds) => {
            Duration::try_from_secs_f64(seconds).map_err(|_| "write a positive number of seconds".into())
        }
        Err(_) => text.parse::<Span>().map(|span| span.0),
    }
    .and_then(|timeout| match timeout {
        _ if timeout.is_zero() || timeout > LONGEST_RUN.0 => {
            Err("write more than 0 and less than a year".into())
        }
        _ => Ok(timeout),
    })
}

/// One run of a one-shot command.
pub struct Run {
    pub context: Arc<Context>,
    /// The settings of this run: its targets and limits, with CPU sampling off unless adjusted.
    pub settings: Arc<Settings>,
    engine: Engine,
    command: Option<Held>,
    timeout: Option<Duration>,
    passed: Duration,
    /// The target flags, as they were given.
    flags: String,
    /// For a command that prints as it goes: what ends the run early.
    ending: Option<Arc<Notify>>,
}

impl Run {
    /// Checks privileges, and sets up the filters, the budget and the stack pipeline.
    pub fn start(args: &RunArgs, adjust: impl FnOnce(&mut Config)) -> Result<Self> {
        Self::start_with(args, &[], adjust)
    }

    /// The same with more collectors, which then run as they do in an exporter.
    pub fn start_with(
        args: &RunArgs,
        more: &[Registration],
        adjust: impl FnOnce(&mut Config),
    ) -> Result<Self> {
        let mut config = Config { window: LONGEST_RUN, history: LONGEST_RUN, ..Config::default() };
        config.cpu.enabled = false;
        (config.limits.cpu, config.limits.cpu_per_core, config.limits.memory) =
            (Share(None), args.cpu_per_core, MEMORY);
        args.targets.apply(&mut config.targets)?;
        let command = args.command.as_deref().map(Held::spawn).transpose()?;
        if let Some(command) = command.as_ref().filter(|_| config.targets.is_empty() && !args.all) {
            config.targets.pids.push(Count(command.pid()));
            config.targets.command = Some(command.program.clone());
        }
        adjust(&mut config);
        let settings = engine::settings(config, more.is_empty());
        let engine = Engine::start(&settings, &[&[register::<Targets>(), register::<Cpu>()], more].concat())?;
        if let Some(error) = engine.status().get("cpu").and_then(|cpu| cpu["error"].as_str()) {
            bail!("{error}");
        }
        Ok(Self {
            context: engine.context.clone(),
            settings,
            engine,
            command,
            timeout: args.timeout,
            passed: Duration::ZERO,
            flags: args.targets.describe(),
            ending: None,
        })
    }

    /// The process of `-c`.
    pub fn command_pid(&self) -> Option<u32> {
        self.command.as_ref().map(Held::pid)
    }

    /// Shows no progress, which would be drawn over the caller's output. Returns what ends the run early.
    pub fn hand_over_terminal(&mut self) -> Arc<Notify> {
        self.ending.get_or_insert_default().clone()
    }

    /// Call once attached. Says `pilotlight: running: {doing}`, starts the `-c` command, and shows
    /// progress until that ends, the timeout passes or Ctrl-C is pressed. Returns the time taken.
    pub fn wait(&mut self, doing: &str) -> Result<Duration> {
        let (context, samples) = (self.context.clone(), self.settings.config.cpu.enabled);
        self.wait_showing(doing, || match context.stacks.samples() {
            (complete, truncated) if samples => format!("{} samples", complete + truncated),
            _ => String::new(),
        })
    }

    /// Like [`Self::wait`], with the text that a terminal shows meanwhile.
    pub fn wait_showing(&mut self, doing: &str, text: impl Fn() -> String) -> Result<Duration> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let taken = runtime.block_on(self.wait_for_end(doing, text))?;
        if self.engine.status().get("targets").is_some_and(|targets| targets["matched"] == false) {
            tracing::warn!("nothing on this node matched {}", self.flags);
        }
        Ok(taken)
    }

    async fn wait_for_end(&mut self, doing: &str, text: impl Fn() -> String) -> Result<Duration> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut child_ended = signal(SignalKind::child())?;
        let until = match (&self.command, self.timeout) {
            (_, Some(timeout)) => format!("for {}", Span(timeout)),
            (Some(_), None) => "until the command ends".into(),
            (None, None) => "until Ctrl-C".into(),
        };
        log::notice(format_args!("running: {doing}, {until}"));
        log::flush();
        // A command's own output would be drawn over. Left to itself, indicatif would also need `TERM`.
        let terminal = Term::buffered_stderr();
        let is_shown = self.command.is_none()
            && self.ending.is_none()
            && terminal.is_term()
            && env::var_os("TERM") != Some("dumb".into());
        let target = if is_shown {
            ProgressDrawTarget::term_like(Box::new(terminal))
        } else {
            ProgressDrawTarget::hidden()
        };
        let progress = ProgressBar::with_draw_target(None, target);
        progress.set_style(ProgressStyle::with_template("{spinner} {elapsed} {msg}")?);
        self.command.iter_mut().try_for_each(Held::release)?;
        let start = Instant::now();
        // The command may have been killed before there was a handler to hear of it.
        let mut may_have_ended = self.command.is_some();
        let deadline = start + self.timeout.unwrap_or(LONGEST_RUN.0).saturating_sub(self.passed);
        let ending = self.ending.clone().unwrap_or_default();
        loop {
            tokio::select! {
                () = ending.notified() => break,
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
                () = tokio::time::sleep_until(deadline.into()) => break,
                () = async { if !mem::take(&mut may_have_ended) { child_ended.recv().await; } } => if let Some(status) = self.command.as_mut().and_then(Held::status) {
                    if !status.success() {
                        tracing::warn!("the command ended with {status}");
                    }
                    break;
                },
                () = tokio::time::sleep(PROGRESS_INTERVAL), if !progress.is_hidden() => {
                    progress.set_message(text());
                    progress.tick();
                }
            }
        }
        progress.finish_and_clear();
        Ok(start.elapsed())
    }

    /// The stacks of the run, as one window.
    pub fn finish(&mut self) -> Result<Window> {
        self.engine.finish();
        match self.undelivered() {
            0 => {}
            lost => {
                tracing::warn!("{lost} stacks were lost, since they came faster than they could be unwound")
            }
        }
        let forever = SystemTime::now() + LONGEST_RUN.0;
        let window = self.context.recorder.history.windows(SystemTime::UNIX_EPOCH, forever).pop();
        let mut window = window.map(Arc::unwrap_or_clone).context("the stack pipeline failed")?;
        if let Some(command) = &self.command {
            window
                .profiles
                .iter_mut()
                .for_each(|own| own.samples.retain(|sample| !command.stood_in(&sample.labels)));
        }
        Ok(window)
    }

    /// Samples and stacks that were taken and did not reach the window.
    fn undelivered(&self) -> u64 {
        let metrics = self.engine.metrics();
        let losses = metrics.family("pilotlight_lost_total").into_iter().flat_map(|family| &family.series);
        let of_stacks =
            losses.map(|(labels, value)| match (labels.get("source"), labels.get("reason"), value) {
                ("cpu" | "stacks", "ring_full" | "queue_full", Value::Number(count)) => *count as u64,
                _ => 0,
            });
        of_stacks.sum()
    }

    /// Takes off the timeout the time for which measuring has gone on already.
    pub fn count_as_passed(&mut self, passed: Duration) {
        self.passed = passed;
    }

    /// The target flags as they were given; empty if there were none.
    pub fn target_flags(&self) -> &str {
        &self.flags
    }
}

/// Runs `job`; and `tick` as often as it asks for, and once more at the end.
pub fn while_ticking<T>(mut tick: impl FnMut() -> Option<Duration> + Send, job: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_running, stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            while let Some(interval) = tick()
                && stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)
            {}
            tick();
        });
        job()
    })
}

/// Writes a result to standard output. A reader that has gone away is no error.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    log::flush();
    match stdout().write_all(bytes.as_ref()).and_then(|()| stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
