//! A window on its way: its requests, and which of them are not settled yet.

use std::{collections::VecDeque, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use tokio::task;

use super::{backoff::Tries, sink::Target, wire::Wire};
use crate::{
    export::batch::{self, Part},
    model::{Labels, Window},
};

/// Makes one request's message, given the labels that everything gets.
pub type Encoder = fn(&Part, &Labels) -> Vec<u8>;

/// Each attempt at a request sends the same bytes, profile ID included, unless a reload has changed what
/// they should be.
pub struct Parcel {
    pub window: Arc<Window>,
    encode: Encoder,
    /// Each with the size of its message.
    bodies: Vec<(Bytes, usize)>,
    /// What the bodies were made with: the labels, the protocol, and whether they are compressed.
    made_with: Option<(Labels, Wire, bool)>,
    unsettled: VecDeque<Unsettled>,
}

/// A request that the back end has neither taken nor refused for good.
pub struct Unsettled {
    index: usize,
    pub tries: Tries,
}

impl Parcel {
    pub fn new(window: Arc<Window>, encode: Encoder) -> Self {
        Self { window, encode, bodies: Vec::new(), made_with: None, unsettled: VecDeque::new() }
    }

    /// The number of its requests, settled or not.
    pub fn len(&self) -> usize {
        self.bodies.len()
    }

    /// Makes the bodies, unless those at hand suit the target.
    pub async fn encode_for(&mut self, target: &Arc<Target>) -> Result<()> {
        // The labels decide where a window is cut, so one that has partly arrived keeps its own.
        let is_begun = self.unsettled.len() < self.bodies.len();
        let labels = match &self.made_with {
            Some((labels, ..)) if is_begun => labels.clone(),
            _ => target.settings.labels.clone(),
        };
        let wanted = Some((labels.clone(), target.settings.backend.wire, target.settings.backend.gzip));
        if self.made_with == wanted {
            return Ok(());
        }
        let (target, window, encode) = (target.clone(), self.window.clone(), self.encode);
        let encoding = task::spawn_blocking(move || {
            let mut bodies = Vec::new();
            batch::split(&window, &labels, &|part| encode(part, &labels), &mut |message| {
                let size = message.len();
                bodies.push(target.settings.backend.body(message).map(|body| (body, size)));
            });
            bodies.into_iter().collect::<Result<_>>()
        });
        (self.bodies, self.made_with) = (encoding.await??, wanted);
        if !is_begun {
            self.unsettled =
                (0..self.len()).map(|index| Unsettled { index, tries: Tries::default() }).collect();
        }
        Ok(())
    }

    /// The next requests, which together are no larger than one may be. They count as settled unless they
    /// are put back.
    pub fn take(&mut self, most: usize) -> Vec<Unsettled> {
        let mut bytes = 0;
        let fitting = self.unsettled.iter().take(most).enumerate().take_while(|(place, request)| {
            bytes += self.bodies[request.index].1;
            *place == 0 || bytes <= batch::MAX_BYTES
        });
        self.unsettled.drain(..fitting.count()).collect()
    }

    /// It goes first, so that a request that is at fault itself soon runs out of tries.
    pub fn put_back(&mut self, request: Unsettled) {
        self.unsettled.push_front(request);
    }

    pub fn body(&self, request: &Unsettled) -> Bytes {
        self.bodies[request.index].0.clone()
    }
}
