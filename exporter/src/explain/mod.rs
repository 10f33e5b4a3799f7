//! From windows to findings. All but [`Tracker`] are pure functions of the history.
//!
//! Observations are sorted into a [`case::Case`] for each victim and stretch of loss. The first of
//! [`causes::ALL`] that holds for a case tells its story.

mod case;
mod cases;
mod causes;
mod finding;
mod reader;
mod receiving;
#[cfg(test)]
mod replay;
mod stacks;
mod tracker;
mod words;

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime},
};

pub use self::tracker::Tracker;
use self::{cases::Cases, words::counted};
use crate::{
    model::{
        Finding, Report,
        time::{between, utc, utc_span},
    },
    record::{Detail, History},
};

const MAX_FINDINGS: usize = 50;
/// A reader that was stuck shows itself when it reads again, up to this long after the loss.
const HINDSIGHT: Duration = Duration::from_secs(15);
/// Readings are about this far apart during a loss.
const EDGE: Duration = Duration::from_millis(1100);

/// Why packets were lost in a time range. `room` is the memory for stacks that are read from the disk.
pub fn explain(
    history: &History,
    node: &str,
    (from, until): (SystemTime, SystemTime),
    room: usize,
) -> Report {
    let mut cases = Cases::default();
    for window in history.scan(from, until + HINDSIGHT, Detail::Totals) {
        for observation in window.observations.iter().filter(|own| own.end > from) {
            cases.add(observation, observation.start < until);
        }
    }
    let (mut all, mut left_out) = cases.into_all();
    all.sort_by_key(|case| Reverse(case.packets));
    left_out += all.drain(MAX_FINDINGS.min(all.len())..).map(|case| case.packets).sum::<u64>();
    let mut findings: Vec<_> = all.iter().map(|case| finding::of(case, history, room).1).collect();
    add_incidents(&mut findings, history, from, until);
    left_out += findings.extract_if(.., |own| finding::is_stray(own)).map(|own| own.packets).sum::<u64>();
    findings.sort_by_key(|finding| (Reverse(finding.packets), finding.from));
    left_out += findings.drain(MAX_FINDINGS.min(findings.len())..).map(|own| own.packets).sum::<u64>();

    let spans = history.spans(from, until);
    let mut notes = coverage(history, &spans, from, until, findings.is_empty() && left_out == 0);
    notes.extend(history.trouble(from, until).map(|trouble| format!("The report is incomplete: {trouble}.")));
    notes.extend((left_out > 0).then(|| {
        format!(
            "Small losses of {} in all are left out; the page and /windows have them.",
            counted(left_out, "packet")
        )
    }));
    let newest = history.reach().map(|(_, newest)| newest).filter(|&newest| until > newest + EDGE);
    notes.extend(newest.filter(|_| findings.is_empty()).map(|newest| {
        format!("The last window ended at {} UTC. A running exporter adds what came later when the next one ends.", utc(newest, "%F %T"))
    }));
    let (from, until) = spans
        .first()
        .zip(spans.last())
        .map_or((from, until), |(first, last)| (from.max(first.0), until.min(last.1)));
    let cut = findings.iter().filter(|own| own.until + EDGE > until).count() as u64;
    notes.extend((cut > 0).then(|| {
        format!(
            "The report ends during {}, which may have gone on.",
            if cut == 1 { "a loss".into() } else { format!("{cut} losses") }
        )
    }));
    Report { node: node.to_owned(), from, until, findings, notes }
}

/// An incident outlives its windows, and stands in for what can no longer be found in them.
fn add_incidents(findings: &mut Vec<Finding>, history: &History, from: SystemTime, until: SystemTime) {
    for incident in
        history.incidents(|list| list.all()).iter().filter(|own| own.from < until && own.until > from)
    {
        let same = || findings.iter().filter(|own| own.is_of_same_loss(incident));
        let is_better = if incident.from >= from && incident.until <= until {
            same().map(|own| own.packets).sum::<u64>() < incident.packets
                || (incident.cause != Finding::UNKNOWN && same().all(|own| own.cause == Finding::UNKNOWN))
        } else {
            history.spans(from.max(incident.from), until.min(incident.until)).is_empty()
        };
        if is_better {
            findings.retain(|own| !own.is_of_same_loss(incident));
            findings.push(Finding::clone(incident));
        }
    }
}

/// Tells a time in which nothing was lost from one of which nothing is known.
fn coverage(
    history: &History,
    spans: &[(SystemTime, SystemTime)],
    from: SystemTime,
    until: SystemTime,
    is_empty: bool,
) -> Vec<String> {
    let (Some(first), Some(last)) = (spans.first(), spans.last()) else {
        return vec![match history.reach() {
            Some((oldest, newest)) => format!(
                "Nothing is kept of this time. What is kept reaches from {}.",
                utc_span(oldest, newest)
            ),
            None => "Nothing is kept yet, since the first window has not ended.".to_owned(),
        }];
    };
    let mut notes = Vec::new();
    if is_empty {
        notes.push(format!("No packets were lost from {}.", utc_span(from.max(first.0), until.min(last.1))));
        let earlier = history.incidents(|list| list.all()).into_iter().rfind(|own| own.until <= from);
        notes
            .extend(earlier.map(|own| {
                format!("The last incident before that began at {} UTC.", utc(own.from, "%F %T"))
            }));
    }
    let gaps = spans
        .windows(2)
        .map(|pair| (pair[0].1, pair[1].0))
        .filter(|&(end, next)| between(end, next).as_secs() >= 1);
    let (count, longest) = (gaps.clone().count(), gaps.max_by_key(|&(end, next)| between(end, next)));
    notes.extend(longest.map(|(end, next)| {
        let others = if count > 1 {
            format!(", nor of {}", counted(count as u64 - 1, "shorter gap"))
        } else {
            String::new()
        };
        format!("Nothing is kept of {}{others}.", utc_span(end, next))
    }));
    notes
}
