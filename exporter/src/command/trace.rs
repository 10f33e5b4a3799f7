//! `pilotlight trace`.

use std::{
    io::{self, BufWriter, ErrorKind, Write, stdout},
    str::FromStr,
    time::Duration,
};

use anyhow::Result;

use super::{
    Usage,
    counts::Format,
    log,
    oneshot::{Run, RunArgs, while_ticking},
};
use crate::{
    collect::{
        events::Catalog,
        trace::{Trace, Wish},
    },
    config::events::{Event, Pattern, Patterns, filter::Filter},
    export::trace,
    model::Traced,
};

const READING_INTERVAL: Duration = Duration::from_millis(50);
/// Between this many lines, it is checked whether the run is over.
const LINES_AT_ONCE: usize = 10_000;

#[derive(clap::Args)]
pub struct Args {
    /// Events as ftrace spells them (skb:kfree_skb, 'sched:*', 'syscalls:*'; '!name' excludes), or system calls by name
    #[arg(value_name = "PATTERN", required = true, value_delimiter = ',')]
    patterns: Vec<Pattern>,
    /// Print only the events that pass this filter, such as 'reason == SOCKET_RCVBUFF' or 'ret < 0'
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<String>,
    /// Print nothing until this event, which may be followed by `if EXPR`
    #[arg(long, value_name = "EVENT")]
    start_on: Option<Trigger>,
    /// Print nothing after this event, until --start-on happens again
    #[arg(long, value_name = "EVENT")]
    stop_on: Option<Trigger>,
    /// The format: text, or JSON Lines
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    run: RunArgs,
}

/// `PATTERNS [if EXPR]`, as in ftrace's triggers.
#[derive(Clone)]
struct Trigger(Vec<Pattern>, Option<Filter>);

impl FromStr for Trigger {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (patterns, filter) =
            text.split_once(" if ").map_or((text, None), |(patterns, filter)| (patterns, Some(filter)));
        let patterns = patterns.split(',').map(|pattern| pattern.trim().parse()).collect::<Result<_, _>>()?;
        Ok(Self(patterns, filter.map(str::parse).transpose()?))
    }
}

fn entry(catalog: &Catalog, Trigger(patterns, filter): Trigger) -> Result<Event> {
    let patterns = Patterns(patterns.into_iter().map(|pattern| catalog.or_system_call(pattern)).collect());
    let entry = Event { filter, ..Event::of(patterns) };
    entry.problem().map_or(Ok(()), |(_, problem)| Err(Usage(problem)))?;
    Ok(entry)
}

pub fn run(args: Args) -> Result<()> {
    let filter = args
        .filter
        .map(|text| text.parse::<Filter>())
        .transpose()
        .map_err(|problem| Usage(format!("--where: {problem}")))?;
    let mut run = Run::start(&args.run, |_| {})?;
    let catalog = Catalog::open()?;
    let trigger = |trigger: Option<Trigger>| trigger.map(|trigger| entry(&catalog, trigger)).transpose();
    let wish = Wish {
        print: entry(&catalog, Trigger(args.patterns, filter))?,
        start: trigger(args.start_on)?,
        stop: trigger(args.stop_on)?,
    };
    let targets = &run.settings.config.targets;
    let spares_readers = targets.pids.is_empty() && targets.comms.is_empty();
    let mut trace = Trace::start(&run.context, &wish, run.command_pid(), spares_readers)?;
    trace.notes.iter().for_each(log::notice);

    let (clock, ending) = (run.context.host.clock.clone(), run.hand_over_terminal());
    let encode = match args.output {
        Format::Text => trace::text,
        Format::Json => trace::json,
    };
    let write = |events: &mut dyn Iterator<Item = Traced>| -> io::Result<usize> {
        let (mut out, mut lines) = (BufWriter::with_capacity(64 << 10, stdout().lock()), 0);
        for traced in events {
            out.write_all(encode(&traced, clock.wall_at(traced.time)).as_bytes())?;
            lines += 1;
        }
        out.flush().map(|()| lines)
    };
    // With nothing to turn it on again, there is nothing more to wait for.
    let (ends_at_stop, mut written) = (wish.start.is_none() && run.command_pid().is_none(), Ok(0));
    let tick = || {
        if written.is_ok() {
            written = write(&mut std::iter::from_fn(|| trace.next()).take(LINES_AT_ONCE));
        }
        if written.is_err() || (ends_at_stop && trace.has_stopped()) {
            ending.notify_one();
        }
        written
            .as_ref()
            .ok()
            .map(|&lines| if lines == LINES_AT_ONCE { Duration::ZERO } else { READING_INTERVAL })
    };
    while_ticking(tick, || run.wait(&format!("tracing {}", wish.print.patterns)))?;

    let (lost, was_limited) = trace.stop();
    let rest = written
        .and_then(|_| write(&mut std::iter::from_fn(|| trace.next())))
        .and_then(|_| write(&mut trace.unfinished().into_iter()));
    for (reason, count) in lost.into_iter().filter(|(_, count)| *count > 0) {
        let cause = match reason {
            "ring_full" => "they came faster than they could be printed",
            "table_full" => "too many system calls were in progress at once",
            _ => "they came while another BPF program ran",
        };
        tracing::warn!("{count} events were lost, since {cause}");
    }
    if was_limited {
        tracing::warn!("--cpu-per-core was reached, so the events of a part of the time are missing");
    }
    match rest {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
