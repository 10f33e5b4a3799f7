//! Answers that wait for their clients, and the memory that they may hold.

use std::{
    io,
    pin::{Pin, pin},
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{self, Instant},
};

/// A client that has read nothing for this long loses its answer, if another needs the room.
const STALLED: Duration = Duration::from_secs(2);
const PIECE_BYTES: usize = 16 << 10;

/// Room for answers.
pub struct Pool {
    pub capacity: usize,
    free: Arc<Semaphore>,
    answers: Mutex<Vec<Weak<Mutex<Option<Rest>>>>>,
}

/// A part of a pool.
pub struct Room {
    pool: Arc<Pool>,
    _permits: OwnedSemaphorePermit,
}

/// What a client has yet to read.
struct Rest {
    bytes: Bytes,
    last_read: Instant,
    _room: Option<Room>,
}

/// The body of an answer.
pub struct Unsent {
    /// `None` once it has been taken from a stalled client.
    rest: Arc<Mutex<Option<Rest>>>,
    left: usize,
}

impl Pool {
    pub fn new(capacity: usize) -> Arc<Self> {
        let free = Arc::new(Semaphore::new(capacity.min(u32::MAX as usize)));
        Arc::new(Self { capacity, free, answers: Mutex::default() })
    }

    /// Room for an answer, or the whole pool for one that is larger.
    pub fn try_reserve(self: &Arc<Self>, size: usize) -> Option<Room> {
        let permits = self.free.clone().try_acquire_many_owned(self.permits(size)).ok()?;
        Some(Room { pool: self.clone(), _permits: permits })
    }

    /// Waits for that room, and meanwhile takes it from stalled clients.
    pub async fn reserve(self: &Arc<Self>, size: usize) -> Room {
        let mut waiting = pin!(self.free.clone().acquire_many_owned(self.permits(size)));
        loop {
            let answers: Vec<_> = self.answers.lock().iter().filter_map(Weak::upgrade).collect();
            for answer in answers {
                answer.lock().take_if(|rest| rest.last_read.elapsed() >= STALLED);
            }
            if let Ok(permits) = time::timeout(STALLED / 8, &mut waiting).await {
                return Room { pool: self.clone(), _permits: permits.expect("a pool is never closed") };
            }
        }
    }

    fn permits(&self, size: usize) -> u32 {
        size.min(self.capacity).try_into().unwrap_or(u32::MAX)
    }
}

impl Unsent {
    /// A body that holds its room until it is sent or abandoned.
    pub fn new(bytes: Bytes, room: Option<Room>) -> Self {
        let (pool, left) = (room.as_ref().map(|room| room.pool.clone()), bytes.len());
        let rest = Arc::new(Mutex::new(Some(Rest { bytes, last_read: Instant::now(), _room: room })));
        if let Some(pool) = pool {
            let mut answers = pool.answers.lock();
            answers.retain(|answer| answer.strong_count() > 0);
            answers.push(Arc::downgrade(&rest));
        }
        Self { rest, left }
    }
}

impl Body for Unsent {
    type Data = Bytes;
    type Error = io::Error;

    /// Each piece is a copy, since a slice in the connection's buffer would keep the whole answer alive.
    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let length = self.left.min(PIECE_BYTES);
        self.left -= length;
        Poll::Ready((length > 0).then(|| {
            let mut rest = self.rest.lock();
            let rest = rest.as_mut().ok_or(io::ErrorKind::TimedOut)?;
            let piece = Bytes::copy_from_slice(&rest.bytes[..length]);
            rest.bytes.advance(length);
            rest.last_read = Instant::now();
            Ok(Frame::data(piece))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}
