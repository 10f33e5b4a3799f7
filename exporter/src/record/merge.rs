//! Sums of windows.

use std::time::SystemTime;

use crate::model::{Labels, Profile, ProfileBuilder, ProfileKind, Window, WindowPart};

/// The samples of one kind whose labels pass, as a profile with no times.
pub(super) fn sum<'a>(
    kind: ProfileKind,
    windows: impl Iterator<Item = &'a Window>,
    keep: impl Fn(&Labels) -> bool,
) -> Profile {
    let profiles: Vec<_> = windows.filter_map(|window| window.profile(kind)).collect();
    let samples = profiles.iter().flat_map(|profile| &profile.samples).filter(|sample| keep(&sample.labels));
    Profile {
        kind,
        start: SystemTime::UNIX_EPOCH,
        end: SystemTime::UNIX_EPOCH,
        period: profiles.last().map_or(1, |profile| profile.period),
        samples: samples.cloned().collect::<ProfileBuilder>().into_samples(),
    }
}

/// One window with all that two neighbours hold.
pub(super) fn merge(older: &Window, newer: &Window) -> Window {
    let (start, end, both) = (older.start, newer.end, [older, newer]);
    let added = newer.profiles.iter().filter(|profile| older.profile(profile.kind).is_none());
    let kinds = older.profiles.iter().chain(added).map(|profile| profile.kind);
    let profiles =
        kinds.map(|kind| Profile { start, end, ..sum(kind, both.into_iter(), |_| true) }).collect();
    let mut rest = WindowPart::default();
    both.iter().for_each(|window| rest.add_all(&window.latencies, &window.increases));
    let (latencies, increases) = rest.into_sums();
    Window { start, end, profiles, latencies, increases }
}
