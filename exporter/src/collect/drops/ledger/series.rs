//! The series of `pilotlight_packet_drops_total`: bounded, and expiring.

use std::{collections::HashSet, sync::Arc, time::Duration};

use crate::{
    collect::drops::{classify::Cause, location::DropLocation},
    config::drops::Class,
    model::{Labels, Metrics, SECOND, SeriesTable, WindowPart},
};

pub const DROPS: &str = "pilotlight_packet_drops_total";
/// A series at a location that still exists is forgotten after this long without a drop.
const IDLE: u64 = 3600 * SECOND;

struct Series {
    /// An estimate has fractions, which are carried and never shown.
    packets: f64,
    /// Of its interface, or of its namespace if it has none.
    location: DropLocation,
    last_drop: u64,
    /// When its location was last seen to exist.
    last_seen: u64,
}

/// Drops by cause and location.
pub struct DropSeries {
    /// The most series of both tables together; the harmless may take half.
    pub limit: usize,
    losses: SeriesTable<Arc<Labels>, Series>,
    /// Benign and policy drops.
    harmless: SeriesTable<Arc<Labels>, Series>,
}

impl Default for DropSeries {
    fn default() -> Self {
        Self { limit: 0, losses: SeriesTable::new(0), harmless: SeriesTable::new(0) }
    }
}

impl DropSeries {
    /// Counts drops. Zero of them makes a series, or keeps it. With no `location` they go to overflow.
    pub fn add(
        &mut self,
        cause: &Cause,
        location: Option<&DropLocation>,
        packets: f64,
        now: u64,
        increases: &mut WindowPart,
    ) {
        self.losses.set_limit(self.limit.saturating_sub(self.harmless.len()));
        self.harmless.set_limit(self.limit.saturating_sub(self.losses.len()).min(self.limit / 2));
        let table = if cause.class == Class::Loss { &mut self.losses } else { &mut self.harmless };
        let new = |_: &Arc<Labels>| {
            let location = location.map(DropLocation::of_interface).unwrap_or_default();
            Series { packets: 0.0, location, last_drop: now, last_seen: now }
        };
        let own = location.map(|location| Arc::new(location.label(cause.labels())));
        let (labels, series) = match own.filter(|labels| table.admits(labels)) {
            Some(labels) => (labels.clone(), table.row(labels, |labels| labels, new)),
            None => {
                let (class, direction) = (cause.class.name(), cause.direction.name());
                let labels = Labels::from([("class", class), ("direction", direction), ("overflow", "true")]);
                let labels = Arc::new(labels);
                (labels.clone(), table.overflow_row(labels, new))
            }
        };
        let shown = series.packets.round();
        series.packets += packets;
        (series.last_drop, series.last_seen) = (now, now);
        increases.add_increase(DROPS, labels, series.packets.round() - shown);
    }

    /// Forgets idle series, and those whose location has not been among `existing` for `grace`.
    pub fn expire(&mut self, existing: &HashSet<&DropLocation>, grace: Duration, now: u64) {
        let grace = grace.as_nanos() as u64;
        for table in [&mut self.losses, &mut self.harmless] {
            table.retain(|_, series| {
                if series.location.netns.is_empty() || existing.contains(&series.location) {
                    series.last_seen = now;
                }
                now - series.last_seen <= grace && now - series.last_drop <= IDLE.max(grace)
            });
        }
    }

    /// The interfaces at which there is a series of losses.
    pub fn lossy_interfaces(&self) -> HashSet<&DropLocation> {
        let own = self.losses.iter().filter(|(labels, _)| labels.get("overflow").is_empty());
        own.map(|(_, series)| &series.location).collect()
    }

    /// Adds each series with its true value. A scraper is to see a new one of losses as 0 first.
    pub fn metrics(&self, zero_for: Duration, out: &mut Metrics) {
        for (labels, series) in self.losses.iter().chain(self.harmless.iter()) {
            let help = "Dropped packets, each at one stage.";
            out.counter(DROPS, help, Labels::clone(labels), series.packets.round());
        }
        self.losses.iter().for_each(|(labels, _)| out.start_at_zero(DROPS, Labels::clone(labels), zero_for));
    }

    /// How many series there are, but for overflow.
    pub fn len(&self) -> usize {
        self.losses.len() + self.harmless.len()
    }
}
