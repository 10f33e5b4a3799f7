//! `pilotlight events`.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Usage,
    counts::{self, Format, Summary},
    log,
    oneshot::{Run, RunArgs, print},
};
use crate::{
    collect::events::{Catalog, PROFILE, Watch, label_names},
    config::{
        events::{Event, Pattern, Patterns, filter::Filter},
        value::Count,
    },
    export::folded,
};

#[derive(clap::Args)]
pub struct Args {
    /// Events as ftrace spells them: sched:sched_wakeup, sched_wakeup, 'sched:*'; '!name' excludes
    #[arg(value_name = "PATTERN", required_unless_present = "list", value_delimiter = ',')]
    patterns: Vec<Pattern>,
    /// Count only the events that pass this filter, such as 'prev_comm ~ "nginx*" && prev_state & 2'
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<String>,
    /// Split the counts by fields, comm, cpu or pod
    #[arg(long, value_name = "FIELDS", value_delimiter = ',')]
    by: Vec<String>,
    /// The most rows that --by makes; further values fold into an overflow row
    #[arg(long, value_name = "N", default_value = "4096")]
    max_series: Count<1, 100_000>,
    /// Also print a sample of the events' stacks, folded
    #[arg(long)]
    stacks: bool,
    /// Print the events that match, with their fields, and count nothing
    #[arg(long, conflicts_with_all = ["filter", "by", "stacks"])]
    list: bool,
    /// The format of the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    run: RunArgs,
}

pub fn run(args: Args) -> Result<()> {
    if args.list { list(args) } else { count(args) }
}

fn list(mut args: Args) -> Result<()> {
    if args.patterns.iter().all(|pattern| pattern.excludes) {
        args.patterns.insert(0, "*".parse().map_err(Usage)?);
    }
    let catalog = Catalog::open()?;
    let (mut text, mut objects) = (String::new(), Vec::new());
    for event in catalog.select(&Patterns(args.patterns))? {
        let fields = catalog.fields(&event)?;
        text += &format!("{event}\n");
        text.extend(fields.iter().map(|field| format!("    {:<24} {}\n", field.name, field.c_type)));
        let fields: Vec<_> =
            fields.iter().map(|field| json!({"name": field.name, "type": field.c_type})).collect();
        objects.push(json!({"event": event, "fields": fields}));
    }
    match args.output {
        Format::Text => print(text),
        Format::Json => print(format!("{}\n", Value::from(objects))),
    }
}

fn count(args: Args) -> Result<()> {
    let filter = args.filter.map(|text| text.parse::<Filter>()).transpose();
    let entry = Event {
        filter: filter.map_err(|problem| Usage(format!("--where: {problem}")))?,
        by: args.by,
        max_series: args.max_series,
        stacks: args.stacks,
        ..Event::of(Patterns(args.patterns))
    };
    if let Some((_, problem)) = entry.problem() {
        return Err(Usage(problem).into());
    }
    let mut run = Run::start(&args.run, |_| {})?;
    if args.stacks {
        run.context.stacks.meet_targets();
    }
    let mut watch = Watch::start(&run.context, &entry, usize::MAX)?;
    watch.notes.iter().for_each(log::notice);
    let taken = run.wait(&format!("counting {}", entry.patterns))?;

    watch.finish();
    let mut counts: Vec<_> =
        watch.totals.counts().map(|(labels, count)| (labels.clone(), count as u64)).collect();
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let stacks = match args.stacks {
        true => Some(run.finish()?.profile(PROFILE).map(folded::encode).unwrap_or_default()),
        false => None,
    };
    if watch.was_limited() {
        log::notice("--cpu-per-core was reached, so the counts are estimates from a part of the time");
    }
    if let skipped @ 1.. = watch.skipped {
        log::notice(format_args!("the kernel withheld {skipped} events that came while a BPF program ran"));
    }
    let (names, seconds): (Vec<_>, _) =
        (entry.by.iter().flat_map(|key| label_names(key)).collect(), taken.as_secs_f64());
    let counts = counts.iter().map(|&(ref labels, count)| counts::Count {
        labels,
        count,
        per_second: count as f64 / seconds,
    });
    let summary = Summary {
        counted: "events",
        seconds,
        estimated: watch.was_limited(),
        columns: &["event"].into_iter().chain(names.iter().map(String::as_str)).collect::<Vec<_>>(),
        counts: counts.collect(),
        stacks,
    };
    print(summary.encode(args.output))
}
