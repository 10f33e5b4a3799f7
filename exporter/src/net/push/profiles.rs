//! A sink of profiles: a cursor that follows the history.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::{
    task,
    time::{self, Instant},
};

use super::{
    backoff::{Backoff, jittered},
    parcel::{Encoder, Parcel},
    sink::Sink,
};
use crate::{model::Window, record::Cursor};

/// A sink that is behind pauses for about this part of a window, and takes about as long to send one.
const CATCH_UP_SPEED: u32 = 10;
/// Pyroscope answers only when it has written its next segment, which it does twice a second.
const MAX_CONCURRENT: usize = 64;
/// A long window is sent no slower, so that the last one fits in the time for the flush.
const LONGEST_DELIVERY: Duration = Duration::from_secs(1);

pub struct ProfilePusher {
    sink: Arc<Sink>,
    cursor: Arc<Cursor>,
    encode: Encoder,
    /// How long the last requests took; zero after a failure, so that a single one tries again.
    latency: Duration,
}

enum Delivery {
    Taken,
    /// In part or in whole, for this reason.
    Refused(String),
    /// The history let go of the window meanwhile, and the cursor has counted it.
    Evicted,
    /// The back end did not answer while pilotlight is stopping.
    Abandoned,
}

impl ProfilePusher {
    pub fn new(sink: Arc<Sink>, cursor: Arc<Cursor>, encode: Encoder) -> Self {
        Self { sink, cursor, encode, latency: Duration::ZERO }
    }

    /// Delivers each window in order, until none is left after the stop.
    pub async fn run(mut self) {
        loop {
            let next = self.next_window().await;
            self.sink.note_evicted(self.cursor.missed());
            let Some(window) = next else {
                if self.sink.is_stopping() {
                    return;
                }
                continue;
            };
            if window.profiles.is_empty() {
                self.sink.note_idle();
                self.cursor.advance();
                continue;
            }
            let delivery = self.deliver(Parcel::new(window, self.encode)).await.unwrap_or_else(|error| {
                tracing::warn!("sink {}: cannot encode a window: {error:#}", self.sink.name);
                Delivery::Refused(format!("{error:#}"))
            });
            match delivery {
                Delivery::Taken => self.sink.note_delivered(),
                Delivery::Refused(cause) => self.sink.note_rejected(cause),
                Delivery::Evicted => continue,
                Delivery::Abandoned => return,
            }
            self.cursor.advance();
        }
    }

    /// Waits for a window, and a little more: that paces a sink that is behind, and spreads the
    /// requests of nodes whose windows close at the same moment.
    async fn next_window(&self) -> Option<Arc<Window>> {
        tokio::select! {
            () = self.cursor.wait() => {}
            () = self.sink.stopped() => {}
        }
        let interval = self.sink.target().settings.interval;
        self.sink.pause(jittered(interval / CATCH_UP_SPEED, 0.0, 2.0), |now| now.interval < interval).await;
        if !self.cursor.is_on_disk() {
            return self.cursor.peek();
        }
        let cursor = self.cursor.clone();
        task::spawn_blocking(move || cursor.peek()).await.ok()?
    }

    /// Tries each of the window's requests until it is settled.
    async fn deliver(&mut self, mut parcel: Parcel) -> Result<Delivery> {
        let (mut delivery, mut backoff) = (Delivery::Taken, Backoff::default());
        loop {
            let (target, is_stopping) = (self.sink.target(), self.sink.is_stopping());
            let backend = &target.settings.backend;
            parcel.encode_for(&target).await?;
            let round = parcel.take(self.concurrency(parcel.len(), target.settings.interval));
            if round.is_empty() {
                return Ok(delivery);
            }
            let began = Instant::now();
            let sending = round.iter().map(|own| self.sink.send(&target, backend.request(parcel.body(own))));
            let attempts = join_all(sending).await;
            self.latency = began.elapsed();
            let is_answered = attempts.iter().any(|attempt| attempt.answer.is_some());

            let mut asked = None;
            for (mut request, attempt) in round.into_iter().zip(attempts) {
                match attempt.outcome.map_err(|failure| (request.tries.after(failure.retry), failure)) {
                    Ok(()) => backoff = Backoff::default(),
                    Err((None, failure)) => delivery = Delivery::Refused(failure.message),
                    Err((wait, _)) => {
                        asked = asked.max(wait);
                        parcel.put_back(request);
                    }
                }
            }
            let Some(asked) = asked else { continue };
            self.latency = Duration::ZERO;
            match (is_stopping, is_answered) {
                (true, false) => return Ok(Delivery::Abandoned),
                // A wait that has grown would outlast the flush.
                (true, true) => time::sleep(Backoff::default().wait(asked)).await,
                _ => self.sink.pause(backoff.wait(asked), |now| !now.backend.is_same_server(backend)).await,
            }
            if !self.sink.target().settings.backend.is_same_server(backend) {
                backoff = Backoff::default();
            }
            if !self.cursor.is_at(&parcel.window) {
                return Ok(Delivery::Evicted);
            }
        }
    }

    /// As few requests at a time as deliver a window of so many in time: one, to a quick back end.
    fn concurrency(&self, requests: usize, interval: Duration) -> usize {
        let time = (interval / CATCH_UP_SPEED).min(LONGEST_DELIVERY);
        ((requests as f64 * self.latency.div_duration_f64(time)).ceil() as usize).clamp(1, MAX_CONCURRENT)
    }
}
