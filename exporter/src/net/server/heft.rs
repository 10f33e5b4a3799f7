//! Notices when a connection's buffers grow, so that only a few connections have large ones.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::Notify,
};

/// What fits in the buffer with which a connection starts.
const LIGHT_BYTES: usize = 8 << 10;

/// A connection is heavy once its client has sent much without an answer, or has left an answer waiting. Buffers
/// do not shrink, so it stays heavy.
pub struct Heft {
    is_heavy: AtomicBool,
    unanswered: AtomicUsize,
    grown: Arc<Notify>,
}

impl Heft {
    /// `grown` hears when it becomes heavy.
    pub fn new(grown: Arc<Notify>) -> Arc<Self> {
        Arc::new(Self { is_heavy: false.into(), unanswered: 0.into(), grown })
    }

    pub fn is_heavy(&self) -> bool {
        self.is_heavy.load(Relaxed)
    }

    /// Whether it was light until now.
    fn grow(&self) -> bool {
        let was_light = !self.is_heavy.swap(true, Relaxed);
        if was_light {
            self.grown.notify_one();
        }
        was_light
    }
}

/// A stream that keeps its [`Heft`] up to date.
pub struct Weighed(pub TcpStream, pub Arc<Heft>);

impl AsyncRead for Weighed {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self(stream, heft) = self.get_mut();
        // Many may be about to grow at once, so each first lets the server close the ones too many.
        if heft.unanswered.load(Relaxed) >= LIGHT_BYTES && heft.grow() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let outcome = Pin::new(stream).poll_read(context, buffer);
        heft.unanswered.fetch_add(buffer.filled().len() - before, Relaxed);
        outcome
    }
}

impl AsyncWrite for Weighed {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self(stream, heft) = self.get_mut();
        let outcome = Pin::new(stream).poll_write_vectored(context, pieces);
        if heft.unanswered.swap(0, Relaxed) >= LIGHT_BYTES || outcome.is_pending() {
            heft.grow();
        }
        outcome
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
