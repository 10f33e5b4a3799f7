//! The bound on what answers cost: one is built at a time, and few bytes wait for slow clients.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    task,
    time::{self, Instant},
};

use super::{
    reply::{Outcome, Refusal},
    unsent::Pool,
};

/// An answer this small goes straight into its connection's buffer.
const TINY_BYTES: usize = 4 << 10;
/// Answers up to this size have a pool of their own, which large ones cannot fill.
const SMALL_BYTES: usize = 256 << 10;
const SMALL_POOL_BYTES: usize = 1 << 20;

/// A queue for one kind of request. Queues do not wait for each other.
pub struct Queue {
    turn: Arc<Semaphore>,
    small: Arc<Pool>,
    large: Arc<Pool>,
    timeout: Duration,
}

impl Queue {
    /// A queue whose unsent large answers take `capacity` bytes, or one answer's if that is larger.
    /// It takes turns with the one that it replaces at a reload.
    pub fn new(capacity: usize, timeout: Duration, before: Option<&Self>) -> Self {
        let large = before.map(|before| before.large.clone()).filter(|large| large.capacity == capacity);
        Self {
            turn: before.map_or_else(|| Arc::new(Semaphore::new(1)), |before| before.turn.clone()),
            small: before.map_or_else(|| Pool::new(SMALL_POOL_BYTES), |before| before.small.clone()),
            large: large.unwrap_or_else(|| Pool::new(capacity)),
            timeout,
        }
    }

    /// Builds an answer off the runtime's thread when its turn has come. One that finds no room to wait for its
    /// client holds up nobody: it is dropped, and built again once there is room.
    pub async fn run(&self, work: impl Fn() -> Outcome + Send + Sync + 'static) -> Outcome {
        let (work, deadline, mut reserved) = (Arc::new(work), Instant::now() + self.timeout, None);
        let late = || Refusal::busy("other requests took all of server.timeout; try again");
        loop {
            let turn =
                time::timeout_at(deadline, self.turn.clone().acquire_owned()).await.map_err(|_| late())?;
            // The turn goes with the work, which runs on if the client hangs up.
            let work = work.clone();
            let built = task::spawn_blocking(move || (work(), turn)).await;
            let (outcome, turn) =
                built.map_err(|_| Refusal::internal("the answer could not be built; see the log"))?;
            let reply = outcome?;
            let pool = match reply.size() {
                ..=TINY_BYTES => return Ok(reply),
                size if size <= SMALL_BYTES => &self.small,
                _ => &self.large,
            };
            let size = reply.size();
            if let Some(room) = reserved.take().or_else(|| pool.try_reserve(size)) {
                return Ok(reply.held_in(room));
            }
            drop((reply, turn));
            reserved = Some(time::timeout_at(deadline, pool.reserve(size)).await.map_err(|_| late())?);
        }
    }
}
