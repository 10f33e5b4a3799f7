//! A sink of profiles: a cursor that follows the history.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::task;

use super::sink::{Backoff, Sink, Stop, jittered};
use crate::{
    export::batch::{self, Series},
    model::{Labels, Window},
    record::Cursor,
};

/// A sink that is behind sends about this many windows in the time of one.
const CATCH_UP_SPEED: u32 = 10;

/// Makes one request's message.
pub type Encoder = fn(&[Series], &Labels) -> Vec<u8>;

pub struct ProfilePusher {
    pub sink: Arc<Sink>,
    pub encode: Encoder,
    /// The labels that everything gets.
    pub common: Arc<Labels>,
    pub window: Duration,
    pub stop: Stop,
}

enum Delivery {
    Taken,
    Refused,
    /// The history let go of the window meanwhile, and the cursor has counted it.
    Evicted,
    /// The back end failed while pilotlight is stopping.
    Abandoned,
}

impl ProfilePusher {
    /// Delivers each window in order, until none is left after the stop.
    pub async fn run(mut self) {
        let sink = self.sink.clone();
        let Some(cursor) = &sink.cursor else { return };
        while let Some(window) = self.next_window(cursor).await {
            match self.deliver(cursor, &window).await {
                Delivery::Taken => cursor.advance(),
                Delivery::Refused => {
                    sink.note_rejected();
                    cursor.advance();
                }
                Delivery::Evicted => {}
                Delivery::Abandoned => return,
            }
        }
    }

    /// Waits for a window, and a little more: that paces a sink that is behind, and spreads the
    /// requests of nodes whose windows close at the same moment.
    async fn next_window(&mut self, cursor: &Cursor) -> Option<Arc<Window>> {
        tokio::select! {
            _ = cursor.wait() => {}
            () = self.stop.wait() => {}
        }
        self.stop.pause(jittered(self.window / CATCH_UP_SPEED, 0.0, 2.0)).await;
        cursor.peek()
    }

    async fn deliver(&mut self, cursor: &Cursor, window: &Arc<Window>) -> Delivery {
        if window.profiles.is_empty() {
            self.sink.note_idle();
            return Delivery::Taken;
        }
        let Ok(bodies) = self.bodies(window.clone()).await else { return Delivery::Refused };
        let mut delivery = Delivery::Taken;
        for body in bodies {
            match self.send(cursor, window, body).await {
                Delivery::Taken => {}
                Delivery::Refused => delivery = Delivery::Refused,
                other => return other,
            }
        }
        delivery
    }

    fn bodies(&self, window: Arc<Window>) -> task::JoinHandle<Vec<Bytes>> {
        let (sink, common, encode) = (self.sink.clone(), self.common.clone(), self.encode);
        task::spawn_blocking(move || {
            let mut bodies = Vec::new();
            let mut keep = |message| bodies.push(sink.backend.body(message));
            batch::split(&window, &common, &|series| encode(series, &common), &mut keep);
            bodies
        })
    }

    /// Tries one request until it is settled. The same bytes go each time, profile IDs included.
    async fn send(&mut self, cursor: &Cursor, window: &Arc<Window>, body: Bytes) -> Delivery {
        let mut backoff = Backoff::default();
        loop {
            let is_last_try = self.stop.is_set();
            let Err(failure) = self.sink.send(body.clone()).await else { return Delivery::Taken };
            let Some(wait) = backoff.after(failure.retry) else { return Delivery::Refused };
            if is_last_try {
                return Delivery::Abandoned;
            }
            self.stop.pause(wait).await;
            if !cursor.peek().is_some_and(|oldest| Arc::ptr_eq(&oldest, window)) {
                return Delivery::Evicted;
            }
        }
    }
}
