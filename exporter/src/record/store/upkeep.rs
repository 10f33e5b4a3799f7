//! What to thin and what to remove. It does no I/O.

use std::time::{Duration, SystemTime};

use super::format::WindowFile;
use crate::model::time::unix;

/// From each age on, the windows of each stretch of this length become one.
const LEVELS: [(Duration, u64); 2] =
    [(Duration::from_secs(2 * 3600), 300), (Duration::from_secs(86_400), 3600)];
/// The most files that become one in a step. If they are short of room, it takes this few, and spares the newest.
const MAX_THINNED: usize = 64;
const FEWEST_THINNED: usize = 8;
const NEWEST: usize = 6;
/// The most files of windows that are whole, of windows of incidents, and of any kind.
const MAX_WHOLE: usize = 2048;
const MAX_PINNED: usize = 2048;
const MAX_FILES: usize = 16_384;
/// A file takes whole blocks.
const BLOCK: u64 = 4096;

/// The disk space of a file.
pub fn space(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK)
}

/// One stored window.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub file: WindowFile,
    pub space: u64,
    pub is_damaged: bool,
    /// Whether it is kept whole, and longest.
    pub is_pinned: bool,
}

/// The stored windows, the oldest first, and the space that they may take.
pub struct Stock {
    files: Vec<Stored>,
    room: u64,
}

impl Stock {
    /// `pins` come in order of importance, and get at most half of the room.
    pub fn new(sizes: Vec<(WindowFile, u64, bool)>, pins: &[(SystemTime, SystemTime)], room: u64) -> Self {
        let stored =
            |(file, bytes, is_damaged)| Stored { file, space: space(bytes), is_damaged, is_pinned: false };
        let (mut files, mut left, mut count) =
            (sizes.into_iter().map(stored).collect::<Vec<_>>(), room / 2, 0);
        for &(from, until) in pins {
            let first = files.partition_point(|own| own.file.end <= from);
            for own in files[first..].iter_mut().take_while(|own| own.file.start < until) {
                if !own.is_pinned && !own.is_damaged && own.space <= left && count < MAX_PINNED {
                    (own.is_pinned, left, count) = (true, left - own.space, count + 1);
                }
            }
        }
        Self { files, room }
    }

    /// The files that ended before `oldest`, and the oldest others that leave no room for `wanted` more bytes.
    pub fn surplus(&self, oldest: SystemTime, wanted: u64) -> Vec<WindowFile> {
        let mut order = self.files.clone();
        order.sort_by_key(|own| (own.file.end >= oldest, own.is_pinned));
        let (mut taken, mut count) =
            (space(wanted) + order.iter().map(|own| own.space).sum::<u64>(), order.len());
        let surplus = order.into_iter().take_while(|own| {
            let must_go = own.file.end < oldest || taken > self.room || count >= MAX_FILES;
            (taken, count) = (taken - own.space, count - 1);
            must_go
        });
        surplus.map(|own| own.file).collect()
    }

    /// Neighbours that are to become one file next; none if nothing is due. Windows younger than `whole_for` stay
    /// whole unless they are short of room.
    pub fn to_thin(&self, now: SystemTime, whole_for: Duration) -> Vec<WindowFile> {
        let whole = || self.files.iter().filter(|own| own.file.windows == 1 && !own.is_pinned);
        let is_short =
            whole().count() > MAX_WHOLE || whole().map(|own| own.space).sum::<u64>() > self.room / 2;
        let for_room = || {
            let older = &self.files[..self.files.len().saturating_sub(NEWEST)];
            runs(older, LEVELS[0].1).find(|run| is_short && run.len() >= FEWEST_THINNED)
        };
        let for_age = |&(age, length): &(Duration, u64)| {
            let is_old = |own: &Stored| {
                (stretch(own, length) + 1) * length + age.max(whole_for).as_secs() <= unix(now).as_secs()
            };
            runs(&self.files, length).find(|run| is_old(&run[0]))
        };
        let run = for_room().or_else(|| LEVELS.iter().find_map(for_age));
        run.into_iter().flatten().take(MAX_THINNED).map(|own| own.file).collect()
    }
}

fn stretch(own: &Stored, length: u64) -> u64 {
    unix(own.file.start).as_secs() / length
}

/// Two or more files that begin in the same stretch, with no gap between them.
fn runs(files: &[Stored], length: u64) -> impl Iterator<Item = &[Stored]> {
    let belong_together = move |older: &Stored, newer: &Stored| {
        [older, newer].iter().all(|own| !own.is_pinned && !own.is_damaged)
            && older.file.end == newer.file.start
            && stretch(older, length) == stretch(newer, length)
    };
    files.chunk_by(belong_together).filter(|run| run.len() > 1)
}
