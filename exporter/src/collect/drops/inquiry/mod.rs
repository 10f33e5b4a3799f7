//! Gathers, while packets are lost, the evidence that `explain` will need.
//!
//! It turns each reading of the drops into an [`Observation`] for the window. While a loss is new, it asks
//! for a reading every second, and looks at the sockets that lose packets and at their readers.

mod census;
mod cpus;
mod hooks;
mod limits;
mod links;
mod qdisc;
mod schedule;
mod sockets;
mod tally;

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use self::{cpus::Cpus, limits::Limits, schedule::Schedule, sockets::Sockets};
use super::{accounting::Taken, dropped::Dropped, read::namespaces::Namespaces};
use crate::{
    collect::Context,
    config::drops::Class,
    model::{Loss, Observation, SECOND, WindowPart},
};

/// The time between two looks at a socket. It divides no usual period of a CPU quota or of a timer.
const LOOK_INTERVAL: Duration = Duration::from_millis(23);
/// Readings are asked for at the first tick after this.
const READING_INTERVAL: u64 = SECOND / 2;

/// The gathering of evidence, for as long as drops are counted.
pub struct Inquiry {
    context: Arc<Context>,
    schedule: Schedule,
    /// Or why they cannot be watched.
    sockets: Result<Sockets, String>,
    limits: Limits,
    cpus: Cpus,
    last_reading: u64,
    /// What no window has taken yet.
    part: WindowPart,
}

impl Inquiry {
    /// Loads the programs now, since a short loss would be over before they were. Nothing is attached.
    pub fn new(context: &Arc<Context>, namespaces: Arc<Namespaces>) -> Self {
        Self {
            schedule: Schedule::new(context.host.clock.now()),
            sockets: Sockets::load(context).map_err(|error| format!("{error:#}")),
            limits: Limits::new(context.host.clone(), namespaces),
            cpus: Cpus::default(),
            last_reading: 0,
            part: WindowPart::default(),
            context: context.clone(),
        }
    }

    /// Why the readers of sockets cannot be watched.
    pub fn failure(&self) -> Option<&str> {
        self.sockets.as_ref().err().map(String::as_str)
    }

    /// Whether a loss is being followed, and it is time for the next reading.
    pub fn wants_reading(&self, now: u64) -> bool {
        now >= self.last_reading + READING_INTERVAL && self.schedule.is_following(now)
    }

    /// Looks at the sockets that are watched, and says how often to; `None` if there are none.
    pub fn look(&mut self) -> Option<Duration> {
        let now = self.context.host.clock.now();
        let sockets = self.sockets.as_mut().ok().filter(|sockets| !sockets.is_empty())?;
        sockets.look(now);
        // Readings may be held back, and must not keep the hooks attached.
        if !self.schedule.is_following(now) {
            sockets.choose(now, |_| false, &[], &[]);
        }
        Some(LOOK_INTERVAL)
    }

    /// Notes a reading. `receiving` is each CPU's seconds of receive work so far.
    pub fn take(&mut self, Taken { span, drops, sockets: listed, softnet }: Taken, receiving: &[f64]) {
        let (host, now) = (&self.context.host, span.end);
        let losses: Vec<&Dropped> = drops.iter().filter(|own| own.cause.class == Class::Loss).collect();
        let is_receiving = losses.iter().any(|own| own.cause.stage != "stack");
        let mut observation = Observation {
            start: host.clock.wall_at(span.start),
            end: host.clock.wall_at(now),
            losses: Vec::new(),
            sockets: Vec::new(),
            cpus: self.cpus.advance(host, now, receiving, &softnet, is_receiving),
        };
        for dropped in &losses {
            let (labels, limit) = (Arc::new(dropped.labels()), self.limits.of(dropped, now));
            observation.add_loss(Loss { labels, packets: dropped.packets, limit });
        }
        let is_watching = self.sockets.as_ref().is_ok_and(|sockets| !sockets.is_empty());
        self.schedule.advance(&span, losses.iter().copied().map(sockets::place_of), is_watching);
        if let Ok(sockets) = &mut self.sockets {
            observation.sockets = sockets.take(host.clock.now());
            let is_due = |place: &_| self.schedule.is_watched(place, now);
            sockets.choose(host.clock.now(), is_due, &losses, &listed);
        }
        self.last_reading = now;
        if !observation.losses.is_empty() || !observation.sockets.is_empty() {
            self.part.observe(observation);
        }
    }

    /// Hands over the observations since the last call.
    pub fn close_window(&mut self, part: &mut WindowPart) {
        part.absorb(std::mem::take(&mut self.part));
    }

    /// The sockets that are watched now, for `/status`.
    pub fn status(&self) -> Value {
        self.sockets.as_ref().map_or_else(|_| json!([]), Sockets::status)
    }

    /// The sockets that lost packets while as many as can be were being watched.
    pub fn unwatched(&self) -> u64 {
        self.sockets.as_ref().map_or(0, |sockets| sockets.unwatched)
    }
}
