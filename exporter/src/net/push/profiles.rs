//! A sink of profiles: a cursor that follows the history.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use tokio::task;

use super::{
    backoff::{Backoff, jittered},
    sink::{Sink, Target},
    wire::Wire,
};
use crate::{
    export::batch::{self, Series},
    model::{Labels, Window},
    record::Cursor,
};

/// A sink that is behind sends about this many windows in the time of one.
const CATCH_UP_SPEED: u32 = 10;

/// Makes one request's message, given the labels that everything gets.
pub type Encoder = fn(&[Series], &Labels) -> Vec<u8>;

pub struct ProfilePusher {
    pub sink: Arc<Sink>,
    pub cursor: Arc<Cursor>,
    pub encode: Encoder,
}

enum Delivery {
    Taken,
    Refused,
    /// The history let go of the window meanwhile, and the cursor has counted it.
    Evicted,
    /// The back end failed while pilotlight is stopping.
    Abandoned,
}

/// A window on its way. Each attempt sends the same bytes, profile IDs included, unless a reload
/// has changed what they should be.
struct Parts {
    window: Arc<Window>,
    bodies: Vec<Bytes>,
    /// What the bodies were made with: the labels, the protocol, and whether they are compressed.
    made_with: Option<(Labels, Wire, bool)>,
    /// How many of them the back end has taken or refused.
    settled: usize,
}

impl ProfilePusher {
    /// Delivers each window in order, until none is left after the stop.
    pub async fn run(self) {
        while let Some(window) = self.next_window().await {
            let delivery = self.deliver(window).await.unwrap_or_else(|error| {
                tracing::warn!("sink {}: cannot encode a window: {error:#}", self.sink.name);
                Delivery::Refused
            });
            match delivery {
                Delivery::Taken => self.cursor.advance(),
                Delivery::Refused => {
                    self.sink.note_rejected();
                    self.cursor.advance();
                }
                Delivery::Evicted => {}
                Delivery::Abandoned => return,
            }
        }
    }

    /// Waits for a window, and a little more: that paces a sink that is behind, and spreads the
    /// requests of nodes whose windows close at the same moment.
    async fn next_window(&self) -> Option<Arc<Window>> {
        tokio::select! {
            _ = self.cursor.wait() => {}
            () = self.sink.stopped() => {}
        }
        let interval = self.sink.target().settings.interval;
        self.sink.pause(jittered(interval / CATCH_UP_SPEED, 0.0, 2.0), |now| now.interval < interval).await;
        self.cursor.peek()
    }

    /// Tries each of the window's requests until it is settled.
    async fn deliver(&self, window: Arc<Window>) -> Result<Delivery> {
        if window.profiles.is_empty() {
            self.sink.note_idle();
            return Ok(Delivery::Taken);
        }
        let mut parts = Parts { window, bodies: Vec::new(), made_with: None, settled: 0 };
        let (mut delivery, mut backoff) = (Delivery::Taken, Backoff::default());
        loop {
            let (target, is_last_try) = (self.sink.target(), self.sink.is_stopping());
            let backend = &target.settings.backend;
            self.encode_for(&target, &mut parts).await?;
            let Some(body) = parts.bodies.get(parts.settled) else { return Ok(delivery) };
            let outcome = self.sink.send(&target, backend.request(body.clone())).await.outcome;
            let wait = outcome.as_ref().err().and_then(|failure| backoff.after(failure.retry));
            let Some(wait) = wait else {
                if outcome.is_err() {
                    delivery = Delivery::Refused;
                }
                (parts.settled, backoff) = (parts.settled + 1, Backoff::default());
                continue;
            };
            if is_last_try {
                return Ok(Delivery::Abandoned);
            }
            self.sink.pause(wait, |now| !now.backend.is_same_server(backend)).await;
            if !self.sink.target().settings.backend.is_same_server(backend) {
                backoff = Backoff::default();
            }
            if !self.cursor.peek().is_some_and(|oldest| Arc::ptr_eq(&oldest, &parts.window)) {
                return Ok(Delivery::Evicted);
            }
        }
    }

    /// Makes the bodies, unless those at hand suit the target.
    async fn encode_for(&self, target: &Arc<Target>, parts: &mut Parts) -> Result<()> {
        // The labels decide where a window is cut, so one that has partly arrived keeps its own.
        let labels = match &parts.made_with {
            Some((labels, ..)) if parts.settled > 0 => labels.clone(),
            _ => target.settings.labels.clone(),
        };
        let wanted = Some((labels.clone(), target.settings.backend.wire, target.settings.backend.gzip));
        if parts.made_with == wanted {
            return Ok(());
        }
        let (target, window, encode) = (target.clone(), parts.window.clone(), self.encode);
        let encoding = task::spawn_blocking(move || {
            let mut bodies = Vec::new();
            let mut keep = |message| bodies.push(target.settings.backend.body(message));
            batch::split(&window, &labels, &|series| encode(series, &labels), &mut keep);
            bodies.into_iter().collect::<Result<_>>()
        });
        (parts.bodies, parts.made_with) = (encoding.await??, wanted);
        Ok(())
    }
}
