//! What some sockets' own counts have gained, against what has been counted for them.

use crate::model::apportion;

#[derive(Clone, Copy, Default)]
pub struct Debt {
    /// At the last listing, and at the last at which they gained any.
    pub gained: u64,
    pub last_gain: u64,
    /// All that they have gained, less what has been counted.
    owed: i64,
}

impl Debt {
    /// Begins a listing.
    pub fn begin(&mut self) {
        self.gained = 0;
    }

    pub fn gain(&mut self, buffers: u64) {
        (self.gained, self.owed) = (self.gained + buffers, self.owed + buffers as i64);
        self.last_gain = if self.gained > 0 { self.gained } else { self.last_gain };
    }

    pub fn pay(&mut self, buffers: u64) {
        self.owed -= buffers as i64;
    }

    /// The sockets are read last. Of their excess, only what the next counters may explain is kept.
    pub fn write_off(&mut self) {
        self.owed = self.owed.clamp(0, self.gained as i64);
    }
}

/// As many of `buffers` as each debt accounts for. What the listing before the last left comes first: unlike
/// the last one's gains, it was all dropped before `buffers` were counted.
pub fn explain(debts: impl Iterator<Item = Debt> + Clone, mut buffers: u64) -> Vec<u64> {
    let mut settle = |part: fn(u64, u64) -> u64| {
        let parts = debts.clone().map(|debt| part(debt.owed.max(0) as u64, debt.gained));
        let paid = buffers.min(parts.clone().sum());
        buffers -= paid;
        apportion(paid, parts)
    };
    settle(u64::saturating_sub)
        .into_iter()
        .zip(settle(u64::min))
        .map(|(older, newer)| older + newer)
        .collect()
}
