//! `pilotlight drops`.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use parking_lot::Mutex;

use super::{
    counts::{Count, Format, Summary, table},
    log,
    oneshot::{Run, RunArgs, print, while_ticking},
};
use crate::{
    collect::drops::{KEYS, PROFILE, Row, Split, Watch},
    export::folded,
    model::{Health, Labels, Verdict},
};

const READING_INTERVAL: Duration = Duration::from_secs(1);
/// The live table fits a terminal of 24 lines.
const LIVE_ROWS: usize = 20;
/// The live table has these only if `--by` names them, so that its rows are short.
const DETAILS: [&str; 3] = ["function", "direction", "stage"];

#[derive(clap::Args)]
pub struct Args {
    /// Split the counts by these [default: the labels of the metrics]
    #[arg(long, value_name = "KEYS", value_delimiter = ',', value_parser = PossibleValuesParser::new(KEYS))]
    by: Vec<String>,
    /// Also print the drops' kernel stacks, folded
    #[arg(long)]
    stacks: bool,
    /// The format of the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    run: RunArgs,
}

pub fn run(args: Args) -> Result<()> {
    let split = if args.by.is_empty() { Split::AsMetrics } else { Split::By(args.by.clone()) };
    let mut run = Run::start(&args.run, |_| {})?;
    let mut watch = Watch::start(&run.context, &run.settings, split, args.stacks)?;
    for Health { subject, detail, .. } in watch.health.iter().filter(|one| one.verdict != Verdict::Works) {
        tracing::warn!("{subject}: {detail}");
    }

    let (live, mut last_reading, mut read) = (Mutex::new(String::new()), Instant::now(), Ok(()));
    let tick = || {
        read = watch.read();
        let elapsed = std::mem::replace(&mut last_reading, Instant::now()).elapsed();
        // The first reading comes at once, and has no rate.
        if elapsed >= READING_INTERVAL {
            let rows = watch.rows();
            let rows = &rows[..rows.len().min(LIVE_ROWS)];
            let mut columns = columns(&args.by, rows);
            columns.retain(|key| !(args.by.is_empty() && DETAILS.contains(key)));
            *live.lock() = table(&columns, &counts(rows, |row| row.latest as f64 / elapsed.as_secs_f64()));
        }
        read.is_ok().then_some(READING_INTERVAL)
    };
    let taken = while_ticking(tick, || {
        run.wait_showing("counting dropped packets", || format!("\n{}", live.lock()))
    })?;
    read?;

    let rows = watch.rows();
    let stacks = match args.stacks {
        true => Some(run.finish()?.profile(PROFILE).map(folded::encode).unwrap_or_default()),
        false => None,
    };
    if rows.is_empty() {
        log::notice("no drops were counted");
    }
    if watch.was_limited() {
        log::notice("--cpu-per-core was reached, so counts that the kernel does not keep too are estimates");
    }
    let summary = Summary {
        counted: "drops",
        seconds: taken.as_secs_f64(),
        estimated: watch.was_limited(),
        columns: &columns(&args.by, &rows),
        counts: counts(&rows, |row| row.packets as f64 / taken.as_secs_f64()),
        stacks,
    };
    print(summary.encode(args.output))
}

/// Those that were asked for, or else those that have any values.
fn columns<'a>(by: &'a [String], rows: &[(Labels, Row)]) -> Vec<&'a str> {
    let is_used = |key: &&str| *key == "reason" || rows.iter().any(|(labels, _)| !labels.get(key).is_empty());
    if by.is_empty() {
        KEYS.into_iter().filter(is_used).collect()
    } else {
        by.iter().map(String::as_str).collect()
    }
}

fn counts(rows: &[(Labels, Row)], per_second: impl Fn(&Row) -> f64) -> Vec<Count<'_>> {
    rows.iter()
        .map(|(labels, row)| Count { labels, count: row.packets, per_second: per_second(row) })
        .collect()
}
