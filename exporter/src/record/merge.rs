//! Sums of windows.

use std::{collections::BTreeMap, time::SystemTime};

use super::{interner::Interner, thin::Sum};
use crate::model::{Observation, Profile, ProfileBuilder, ProfileKind, Window, WindowPart};

/// The most observations of a thinned window. Those of incidents are not thinned.
const THINNED_OBSERVATIONS: usize = 10;

/// One window with all that two neighbours hold.
pub(super) fn merge(older: &Window, newer: &Window) -> Window {
    let (start, end, both) = (older.start, newer.end, [older, newer]);
    let added = newer.profiles.iter().filter(|profile| older.profile(profile.kind).is_none());
    let sum = |own: &Profile| {
        let samples = both.iter().filter_map(|window| window.profile(own.kind)).flat_map(|own| &own.samples);
        let period = newer.profile(own.kind).unwrap_or(own).period;
        Profile {
            kind: own.kind,
            start,
            end,
            period,
            samples: samples.cloned().collect::<ProfileBuilder>().into_samples(),
        }
    };
    let mut rest = WindowPart::default();
    both.iter().for_each(|window| rest.add_all(&window.latencies, &window.increases));
    let (latencies, increases) = rest.into_sums();
    let mut observations = both.iter().flat_map(|window| &window.observations).cloned().collect();
    Observation::bound(&mut observations);
    Window {
        start,
        end,
        profiles: older.profiles.iter().chain(added).map(sum).collect(),
        latencies,
        increases,
        observations,
    }
}

/// Stored windows that become one, with all their counts and fewer stacks.
#[derive(Default)]
pub(super) struct Thinned {
    /// With the period of each.
    profiles: BTreeMap<ProfileKind, (u64, Sum)>,
    rest: WindowPart,
}

impl Thinned {
    /// Adds the next window, whose frames are those of `interner`. All stacks together stay within `room` bytes.
    pub fn add(&mut self, window: Window, interner: &mut Interner, room: usize) {
        for profile in window.profiles {
            let (period, sum) = self.profiles.entry(profile.kind).or_default();
            *period = profile.period;
            profile.samples.into_iter().for_each(|sample| sum.add(sample));
        }
        // The counters' labels cannot be thinned, and do not count against the stacks.
        for increase in window.increases {
            self.rest.add_increase(increase.metric, (*increase.labels).clone(), increase.amount);
        }
        self.rest.add_all(&window.latencies, &[]);
        self.rest.observations.extend(window.observations);
        Observation::reduce(&mut self.rest.observations, THINNED_OBSERVATIONS);
        Sum::fit(&mut self.profiles.values_mut().map(|(_, sum)| sum).collect::<Vec<_>>(), interner, room);
    }

    pub fn finish(mut self, start: SystemTime, end: SystemTime) -> Window {
        let profile = |(kind, (period, sum)): (_, (_, Sum))| Profile {
            kind,
            start,
            end,
            period,
            samples: sum.into_samples(),
        };
        let (observations, (latencies, increases)) =
            (std::mem::take(&mut self.rest.observations), self.rest.into_sums());
        Window {
            start,
            end,
            profiles: self.profiles.into_iter().map(profile).collect(),
            latencies,
            increases,
            observations,
        }
    }
}
