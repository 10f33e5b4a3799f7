//! Tells when code that was named has given way to other code at the same address.
//!
//! A cached name comes with the bytes that it rests on. A stack is walked as if they still held, and then they
//! are read again, all at once and no more than once for each batch.

use std::{cell::Cell, rc::Rc};

use super::{Sample, Target};

/// Some bytes of a process as they were. Clones are the same proof.
#[derive(Clone)]
pub struct Proof(Rc<Facts>);

struct Facts {
    bytes: Vec<(u64, Vec<u8>)>,
    checked_at: Cell<u64>,
    holds: Cell<bool>,
}

impl Proof {
    /// Reads the ranges.
    pub fn of(sample: &Sample<'_>, ranges: &[(u64, usize)]) -> Option<Self> {
        let read = |&(address, length): &(u64, usize)| {
            sample.keep(length);
            Some((address, sample.target.read(address, length)?))
        };
        let bytes = ranges.iter().map(read).collect::<Option<_>>()?;
        Some(Self(Rc::new(Facts { bytes, checked_at: sample.now.into(), holds: true.into() })))
    }

    /// Whether it held when it was last checked. It is checked again after the walk.
    pub fn is_assumed(&self, sample: &Sample<'_>) -> bool {
        if self.0.holds.get() && self.0.checked_at.replace(sample.now) != sample.now {
            sample.outcome.assumed.borrow_mut().push(self.clone());
        }
        self.0.holds.get()
    }

    /// Whether it holds now, with all else that was assumed so far checked on the way.
    pub fn holds(&self, sample: &Sample<'_>) -> bool {
        self.is_assumed(sample);
        let mut assumed = sample.outcome.assumed.borrow_mut();
        check(&assumed, sample.target);
        assumed.retain(|proof| !proof.0.holds.get());
        self.0.holds.get()
    }

    /// Whether it was found broken in this batch, whose samples may then be of the old code or of the new.
    pub fn has_just_broken(&self, sample: &Sample<'_>) -> bool {
        !self.0.holds.get() && self.0.checked_at.get() == sample.now
    }
}

/// Whether all still hold. What cannot be read does, since nothing has come in its place.
pub fn check(proofs: &[Proof], target: &dyn Target) -> bool {
    let facts = || proofs.iter().flat_map(|proof| proof.0.bytes.iter().map(move |fact| (proof, fact)));
    let ranges: Vec<_> = facts().map(|(_, (address, bytes))| (*address, bytes.len())).collect();
    for ((proof, (_, then)), now) in facts().zip(target.read_each(&ranges)) {
        proof.0.holds.update(|holds| holds && now.is_none_or(|now| now == *then));
    }
    proofs.iter().all(|proof| proof.0.holds.get())
}
