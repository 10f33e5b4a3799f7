//! The series of the two metrics of drops: bounded, and expiring.

use std::{collections::HashSet, sync::Arc, time::Duration};

use crate::{
    collect::drops::{classify::Cause, dropped::Socket, location::DropLocation},
    config::{drops::Class, plan::Plan},
    model::{Labels, Metrics, SECOND, SeriesTable, Start, WindowPart},
};

pub const DROPS: &str = "pilotlight_packet_drops_total";
pub const SOCKET_DROPS: &str = "pilotlight_socket_drops_total";
/// A series at a location that still exists is forgotten after this long without a drop.
const IDLE: u64 = 3600 * SECOND;

struct Series {
    packets: u64,
    /// Of its interface, or of its namespace if it has none.
    location: DropLocation,
    started: u64,
    last_drop: u64,
    /// When its location was last seen to exist.
    last_seen: u64,
}

type Table = SeriesTable<Arc<Labels>, Series>;

/// Drops by cause and location, and losses by socket.
pub struct DropSeries {
    /// The most series of losses and harmless drops together; the harmless may take half.
    limit: usize,
    losses: Table,
    /// Benign and policy drops.
    harmless: Table,
    sockets: Table,
    /// The time of the reading.
    pub now: u64,
    /// What the series have gained since a window last closed.
    pub increases: WindowPart,
}

impl Default for DropSeries {
    fn default() -> Self {
        let [losses, harmless, sockets] = [0; 3].map(SeriesTable::new);
        Self { limit: 0, losses, harmless, sockets, now: 0, increases: WindowPart::default() }
    }
}

impl DropSeries {
    pub fn set_limits(&mut self, plan: &Plan) {
        self.limit = plan.drop_series;
        self.sockets.set_limit(plan.socket_series);
    }

    /// Counts drops, and says whether they went to overflow, as they do with no `location`. Zero of them
    /// makes a series, or keeps it.
    pub fn add(&mut self, cause: &Cause, location: Option<&DropLocation>, packets: u64) -> bool {
        self.losses.set_limit(self.limit.saturating_sub(self.harmless.len()));
        self.harmless.set_limit(self.limit.saturating_sub(self.losses.len()).min(self.limit / 2));
        let table = if cause.class == Class::Loss { &mut self.losses } else { &mut self.harmless };
        let labels = add_to(table, cause.labels(), &["class", "direction"], location, (packets, self.now));
        let is_overflow = !labels.get("overflow").is_empty();
        self.increases.add_increase(DROPS, labels, packets as f64);
        is_overflow
    }

    /// Counts losses at a socket.
    pub fn add_at(&mut self, socket: &Socket, location: Option<&DropLocation>, packets: u64) {
        let location = location.map(|location| location.at(""));
        let labels =
            add_to(&mut self.sockets, socket.labels(), &["protocol"], location.as_ref(), (packets, self.now));
        self.increases.add_increase(SOCKET_DROPS, labels, packets as f64);
    }

    /// Forgets idle series, and those whose location has not been among `existing` for `grace`.
    pub fn expire(&mut self, existing: &HashSet<&DropLocation>, grace: Duration) {
        let (grace, now) = (grace.as_nanos() as u64, self.now);
        for table in [&mut self.losses, &mut self.harmless, &mut self.sockets] {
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
        let (drops, at_sockets) =
            ("Dropped packets, each at one stage.", "Packets lost at sockets, by their owners.");
        for (name, help, table, is_loss) in [
            (DROPS, drops, &self.harmless, false),
            (DROPS, drops, &self.losses, true),
            (SOCKET_DROPS, at_sockets, &self.sockets, true),
        ] {
            for (labels, series) in table.iter() {
                out.counter(name, help, Labels::clone(labels), series.packets as f64);
                if is_loss {
                    let age = Duration::from_nanos(self.now - series.started);
                    out.start_at_zero(
                        name,
                        Labels::clone(labels),
                        Start { time: series.started, age, zero_for },
                    );
                }
            }
        }
    }

    /// How many series of drops there are, but for overflow.
    pub fn len(&self) -> usize {
        self.losses.len() + self.harmless.len()
    }
}

/// Returns the labels of the series that took the packets. The one for overflow has only those `kept`.
fn add_to(
    table: &mut Table,
    labels: Labels,
    kept: &[&str],
    location: Option<&DropLocation>,
    (packets, now): (u64, u64),
) -> Arc<Labels> {
    let new = |_: &Arc<Labels>| {
        let location = location.map(DropLocation::of_interface).unwrap_or_default();
        Series { packets: 0, location, started: now, last_drop: now, last_seen: now }
    };
    let own = location.map(|location| Arc::new(location.label(labels.clone())));
    let (labels, series) = match own.filter(|labels| table.admits(labels)) {
        Some(labels) => (labels.clone(), table.row(labels, |labels| labels, new)),
        None => {
            let kept = labels.iter().filter(|(name, _)| kept.contains(name));
            let labels = Arc::new(kept.chain([("overflow", "true")]).collect::<Labels>());
            (labels.clone(), table.overflow_row(labels, new))
        }
    };
    series.packets += packets;
    (series.last_drop, series.last_seen) = (now, now);
    labels
}
