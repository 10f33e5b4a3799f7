//! The log: a line a message, on standard error. The journal and container runtimes add the time.

mod backlog;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    fmt,
    io::Write,
    panic, thread,
};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use self::backlog::Backlog;
pub use self::backlog::metrics;
use crate::model::text::printable;

pub fn start(level: Level) {
    // Libraries log requests, and so secrets, at their lower levels.
    let ours = Targets::new().with_target("pilotlight", level).with_target("notice", Level::INFO);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| Backlog)
        .log_internal_errors(false)
        .event_format(Line);
    tracing_subscriber::registry().with(lines).with(ours).init();
    pilotlight_bpf::route_libbpf_log();
    panic::set_hook(Box::new(|panic| {
        let trace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        let trace = trace.map(|trace| format!("\n{trace}")).unwrap_or_default();
        tracing::error!("the {} thread {panic}{trace}", thread::current().name().unwrap_or("unnamed"));
        if thread::current().name() == Some("main") {
            flush();
        }
    }));
}

/// Tells the user something, whatever the level of the log.
pub fn notice(text: impl fmt::Display) {
    let _ = Backlog.write(format!("pilotlight: {text}\n").as_bytes());
}

/// Gives the lines so far a moment to be written.
pub fn flush() {
    let _ = Backlog.flush();
}

struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        };
        message.lines().try_for_each(|line| {
            writeln!(out, "pilotlight: {level}{}", printable(line.replace('\t', " ").as_bytes()))
        })
    }
}
