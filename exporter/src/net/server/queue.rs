//! The bound on what answers cost: one is built at a time, and few bytes wait for slow clients.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task, time,
};

use super::reply::{Outcome, Refusal, Reply};

/// A queue for one kind of request. Queues do not wait for each other.
pub struct Queue {
    turn: Arc<Semaphore>,
    /// A permit for each byte that may be waiting for a client.
    unsent: Arc<Semaphore>,
    capacity: u32,
    timeout: Duration,
}

/// A body that gives its permits back once it has been sent or abandoned.
struct Unsent {
    body: Bytes,
    _permits: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl Queue {
    /// A queue whose unsent answers take `capacity` bytes, or one answer's if that is larger.
    /// It takes turns with the one that it replaces at a reload.
    pub fn new(capacity: usize, timeout: Duration, before: Option<&Self>) -> Self {
        let capacity = capacity.try_into().unwrap_or(u32::MAX);
        let turn = before.map_or_else(|| Arc::new(Semaphore::new(1)), |before| before.turn.clone());
        let unsent = match before {
            Some(before) if before.capacity == capacity => before.unsent.clone(),
            _ => Arc::new(Semaphore::new(capacity as usize)),
        };
        Self { turn, unsent, capacity, timeout }
    }

    /// Builds an answer off the runtime's thread when its turn has come.
    pub async fn run(&self, work: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
        let turn = self.acquire(&self.turn, 1).await?;
        // The turn goes with the work, which runs on if the client hangs up.
        let built = task::spawn_blocking(move || (work(), turn)).await;
        let (outcome, _turn) =
            built.map_err(|_| Refusal::internal("the answer could not be built; see the log"))?;
        let mut reply: Reply = outcome?;
        let permits = self.acquire(&self.unsent, reply.body.len().min(self.capacity as usize) as u32).await?;
        reply.body = Bytes::from_owner(Unsent { body: reply.body, _permits: permits });
        Ok(reply)
    }

    async fn acquire(&self, from: &Arc<Semaphore>, permits: u32) -> Result<OwnedSemaphorePermit, Refusal> {
        match time::timeout(self.timeout, from.clone().acquire_many_owned(permits)).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Refusal::busy("other requests took all of server.timeout; try again")),
        }
    }
}
