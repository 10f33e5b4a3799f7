//! The bound on what answers cost: one is built at a time, and few bytes wait for slow clients.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task, time,
};

use super::reply::{Outcome, Refusal, Reply};

/// A queue for one kind of request. Lanes do not wait for each other.
pub struct Lane {
    turn: Arc<Semaphore>,
    /// A permit for each byte that may be waiting for a client.
    room: Arc<Semaphore>,
    capacity: u32,
    patience: Duration,
}

/// A body that gives its room back once it has been sent or abandoned.
struct Unsent {
    body: Bytes,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl Lane {
    /// A lane whose unsent answers take `capacity` bytes, or one answer's if that is larger.
    pub fn new(capacity: u64, patience: Duration) -> Self {
        let capacity = capacity.try_into().unwrap_or(u32::MAX);
        let room = Arc::new(Semaphore::new(capacity as usize));
        Self { turn: Arc::new(Semaphore::new(1)), room, capacity, patience }
    }

    /// Builds an answer off the runtime's thread when its turn has come.
    pub async fn run(&self, work: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
        let turn = self.acquire(&self.turn, 1).await?;
        // The turn goes with the work, which runs on if the client hangs up.
        let built = task::spawn_blocking(move || (work(), turn)).await;
        let (outcome, _turn) =
            built.map_err(|_| Refusal::internal("the answer could not be built; see the log"))?;
        let mut reply: Reply = outcome?;
        let room = self.acquire(&self.room, reply.body.len().min(self.capacity as usize) as u32).await?;
        reply.body = Bytes::from_owner(Unsent { body: reply.body, _room: room });
        Ok(reply)
    }

    async fn acquire(&self, from: &Arc<Semaphore>, permits: u32) -> Result<OwnedSemaphorePermit, Refusal> {
        match time::timeout(self.patience, from.clone().acquire_many_owned(permits)).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Refusal::busy("other requests took all of server.timeout; try again")),
        }
    }
}
