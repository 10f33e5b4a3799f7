//! The reader's CPU quota ran out.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{
        reader::{Reader, share},
        words::{number, rounded},
    },
    model::{Evidence, Quota},
};

pub const CAUSE: Cause = Cause { name: "reader_throttled", holds, tell };

/// A throttled reader still reads in each period. And the packets must have been lost while it was throttled,
/// not in a burst that then used its quota up.
fn holds(inquest: &Inquest) -> bool {
    inquest.reader_was(|Reader { queue, is_known, .. }| {
        share(queue.throttled, queue.pressed) >= 0.5
            && queue.dropped_while_throttled >= queue.dropped / 3
            && (*is_known || queue.counted == 0)
    }) && inquest.reader.as_ref().and_then(Reader::quota).is_some()
}

fn ran_out(quota: &Quota) -> String {
    let (whose, [throttled, periods]) = (
        if quota.is_inherited { "The CPU quota above it" } else { "Its CPU quota" },
        [quota.throttled_periods, quota.periods].map(number),
    );
    format!(
        "{whose} of {} {} ran out in {throttled} of {periods} periods",
        rounded(quota.cores),
        if quota.cores == 1.0 { "core" } else { "cores" }
    )
}

/// A quota that ran out, whether or not it is the cause.
pub fn evidence(quota: Quota) -> Evidence {
    let evidence = Evidence::new(format!("{} while the socket was watched.", ran_out(&quota)));
    evidence
        .with("quota_cores", quota.cores)
        .with("periods", quota.periods)
        .with("throttled_periods", quota.throttled_periods)
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let quota = reader.quota().unwrap_or_default();
        let fix = match (inquest.case.label("pod"), quota.is_inherited) {
            ("", _) => "Raise or remove the CPU limit: CPUQuota= of a unit, --cpus of a container, or the cgroup's own.",
            (_, false) => "Raise or remove the container's CPU limit.",
            (_, true) => "Raise or remove the CPU limits of the pod's containers, which add up to the pod's own.",
        };
        Account { why: format!("{}, so it did not {}.", ran_out(&quota), reader.duty()), evidence: vec![evidence(quota)], fix: fix.into() }
    })
}
