//! `pilotlight explain`.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use chrono::{DateTime, NaiveDate, NaiveDateTime};
use hyper::Uri;

use super::{
    Usage,
    oneshot::{Run, RunArgs, print},
    view,
};
use crate::{
    collect::{drops::Drops, offcpu::OffCpu, register},
    config::{Config, export::parse_url, value::Span},
    explain::explain,
    export::findings,
    model::{Report, time::unix_seconds},
    net,
};

/// For the stacks of one finding that are read from the disk.
const ROOM: usize = 64 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

#[derive(clap::Args)]
pub struct Args {
    /// An incident's bundle, or a data folder
    #[arg(value_name = "FILE", group = "source")]
    file: Option<PathBuf>,
    /// Ask a running exporter. With a time and no source, http://127.0.0.1:9947 is asked
    #[arg(long, value_name = "URL", group = "source", value_parser = url)]
    url: Option<Uri>,
    /// Read an exporter's data folder
    #[arg(long, value_name = "DIR", group = "source")]
    data_dir: Option<PathBuf>,
    /// How far to look back, such as 30m [default: an exporter's last hour, or all of a folder or bundle]
    #[arg(long, value_name = "TIME", conflicts_with_all = ["from", "until"])]
    since: Option<Span>,
    /// The start: Unix seconds, 2027-01-02T03:12:00+01:00, or '2027-01-02 03:12' in UTC
    #[arg(long, value_name = "T", value_parser = moment)]
    from: Option<SystemTime>,
    /// The end [default: now]
    #[arg(long, value_name = "T", value_parser = moment)]
    until: Option<SystemTime>,
    /// The authorities to trust for an https URL, in PEM
    #[arg(long, value_name = "FILE", requires = "url")]
    ca_file: Option<PathBuf>,
    /// The format of the report
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten, next_help_heading = "Watching, with no source and no time")]
    run: RunArgs,
}

fn url(text: &str) -> Result<Uri, String> {
    let whole = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    if whole.contains('@') {
        return Err("it has credentials in it; set PILOTLIGHT_TOKEN or PILOTLIGHT_BASIC_AUTH instead".into());
    }
    parse_url(&whole).map_err(|problem| format!("it {problem}"))
}

fn moment(text: &str) -> Result<SystemTime, String> {
    let plain = text.trim().trim_end_matches("UTC").trim_end().replace('T', " ");
    let in_utc = ["%F %T%.f", "%F %R"]
        .into_iter()
        .find_map(|format| NaiveDateTime::parse_from_str(&plain, format).ok());
    let in_utc = in_utc.or_else(|| NaiveDate::parse_from_str(&plain, "%F").ok()?.and_hms_opt(0, 0, 0));
    let dated = DateTime::parse_from_rfc3339(text.trim())
        .ok()
        .map(|time| time.to_utc())
        .or(in_utc.map(|time| time.and_utc()));
    let seconds = dated.map(|time| time.timestamp_millis() as f64 / 1e3).or(text.trim().parse().ok());
    let seconds = seconds.filter(|seconds| (0.0..1e10).contains(seconds));
    let advice = "write Unix seconds, 2027-01-02T03:12:00+01:00, or '2027-01-02 03:12' in UTC";
    seconds.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds)).ok_or(advice.into())
}

pub fn run(args: Args) -> Result<()> {
    let (now, epoch) = (SystemTime::now(), SystemTime::UNIX_EPOCH);
    let from = args.since.map(|since| now.checked_sub(since.0).unwrap_or(epoch).max(epoch)).or(args.from);
    let range =
        (from.is_some() || args.until.is_some()).then(|| (from.unwrap_or(epoch), args.until.unwrap_or(now)));
    if range.is_some_and(|(from, until)| from >= until) {
        return Err(Usage("--from must be earlier than --until, which is now by default".into()).into());
    }
    let path = args.file.as_deref().or(args.data_dir.as_deref());
    let is_past = path.is_some() || args.url.is_some() || range.is_some();
    if is_past && args.run.is_given() {
        return Err(Usage(
            "--timeout, -c and the target flags are for watching now; leave them out to ask about the past"
                .into(),
        )
        .into());
    }
    let report = match path {
        Some(path) => of_recording(path, range)?,
        None if is_past => of_exporter(&args, range)?,
        None => watch(&args.run)?,
    };
    print(match args.output {
        Format::Text => findings::text(&report),
        Format::Json => findings::json(&report),
        Format::Html => findings::html(&report, false),
    })
}

fn of_recording(path: &Path, range: Option<(SystemTime, SystemTime)>) -> Result<Report> {
    let recording = view::open(path)?;
    let incidents = recording.history.incidents(|list| list.all());
    let ends =
        incidents.iter().map(|own| own.until).chain(recording.history.reach().map(|(_, newest)| newest));
    let all = (SystemTime::UNIX_EPOCH, ends.max().unwrap_or_else(SystemTime::now));
    Ok(explain(&recording.history, &recording.node, range.unwrap_or(all), ROOM))
}

fn of_exporter(args: &Args, range: Option<(SystemTime, SystemTime)>) -> Result<Report> {
    let base =
        args.url.as_ref().map_or_else(|| format!("http://{}", Config::default().listen), Uri::to_string);
    // An alert's link will do too.
    let (base, given) = base.split_once('?').unwrap_or((&base, ""));
    let base = base.trim_end_matches('/').trim_end_matches("/explain");
    let query = match (args.since, range) {
        // The exporter's clock may differ from ours.
        (Some(since), _) => format!("since={since}"),
        (None, Some((from, until))) => format!("from={}&until={}", unix_seconds(from), unix_seconds(until)),
        (None, None) => {
            given.split('&').filter(|pair| !pair.starts_with("format=")).collect::<Vec<_>>().join("&")
        }
    };
    let answer = net::ask(&format!("{base}/explain?{query}").parse()?, args.ca_file.clone());
    let advice =
        if args.url.is_none() { " (--url names another, and --data-dir reads its folder)" } else { "" };
    let answer = answer.with_context(|| format!("cannot ask the exporter at {base}{advice}"))?;
    serde_json::from_slice(&answer).with_context(|| format!("{base} gave no report of pilotlight's"))
}

/// Measures as an exporter with the default config does.
fn watch(args: &RunArgs) -> Result<Report> {
    let as_exporter =
        |config: &mut Config| (config.window, config.cpu.enabled) = (Config::default().window, true);
    let mut run = Run::start_with(args, &[register::<OffCpu>(), register::<Drops>()], as_exporter)?;
    run.wait_showing("watching for lost packets", String::new)?;
    run.finish()?;
    let history = &run.context.recorder.history;
    Ok(explain(history, &run.settings.node, history.reach().context("nothing was recorded")?, ROOM))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_alerts_logs_and_reports_write_it() {
        // date -ud '2027-01-02 03:12:00' +%s
        let expected = Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_859_520));
        for text in [
            "1798859520",
            "2027-01-02T03:12:00Z",
            "2027-01-02T04:12:00+01:00",
            "2027-01-02 03:12",
            "2027-01-02 03:12:00 UTC",
            "2027-01-02T03:12",
        ] {
            assert_eq!(moment(text), expected, "{text}");
        }
        assert!(
            ["03:12", "yesterday", "-5", "1e300", "1798859520000"].iter().all(|text| moment(text).is_err())
        );
    }
}
