//! The reader ran, and could not keep up.

use super::{Account, Cause, Inquest, without_stack};
use crate::explain::{
    reader::{MOSTLY, share},
    stacks::{CPU, culprit},
    words::{number, percent},
};

pub const CAUSE: Cause = Cause { name: "reader_busy", holds, tell };

/// If it waited for a CPU about as long as it ran, it is too slow only if that time would not have been enough.
fn holds(inquest: &Inquest) -> bool {
    inquest.reader_was(|reader| {
        let (running, ready) =
            (reader.share(|times| times.running), reader.share(|times| times.runqueue + times.running));
        running >= 0.75 || reader.demand().map_or(running >= MOSTLY, |demand| ready >= 0.8 && demand >= 1.1)
    })
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let (samples, running) =
            (inquest.stacks.of_threads(CPU, &reader.threads), percent(reader.share(|times| times.running)));
        let hottest = samples.hottest(culprit);
        let evidence = hottest.as_ref().map(|(name, count, sample)| {
            let text = format!(
                "{} of its {} CPU samples were in {name}, most often at this stack.",
                number(*count),
                number(samples.count())
            );
            samples.evidence(text, sample).with("function", &**name).with("samples", *count)
        });
        let mostly =
            hottest.filter(|&(_, count, _)| share(count, samples.count()) >= 0.4).map(|(name, ..)| name);
        let place = mostly.as_ref().map(|name| format!(", mostly in {name}")).unwrap_or_default();
        let cheaper = mostly.unwrap_or("its work".into());
        Account {
            why: format!("It ran for {running} of the time{place}, and could not keep up."),
            evidence: vec![evidence.unwrap_or_else(|| without_stack(reader, "no CPU sample fell on it"))],
            fix: format!(
                "Make {cheaper} cheaper, or spread the load over more threads (SO_REUSEPORT) or replicas."
            ),
        }
    })
}
