//! Tells when code that was named has given way to other code at the same address.
//!
//! A cached name comes with the bytes that it rests on. A stack is walked as if they still held, and then they
//! are read again, all at once and no more than once for each batch.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use super::Sample;
use crate::model::SECOND;

const RECENT: u64 = 20 * SECOND;
const MAX_RECENT: usize = 64;

/// The proofs that one process's stacks have rested on lately.
#[derive(Default)]
pub struct Recent(RefCell<Vec<Proof>>);

/// Some bytes of a process as they were. Clones are the same proof.
#[derive(Clone)]
pub struct Proof(Rc<Facts>);

struct Facts {
    bytes: Vec<(u64, Vec<u8>)>,
    /// The last batch in which they were checked, and in which a stack rested on them.
    checked_at: Cell<u64>,
    used_at: Cell<u64>,
    /// When they were found changed.
    broken_at: Cell<Option<u64>>,
}

impl Proof {
    /// Reads the ranges.
    pub fn of(sample: &Sample<'_>, ranges: &[(u64, usize)]) -> Option<Self> {
        let read = |&(address, length): &(u64, usize)| {
            sample.keep(length);
            Some((address, sample.target.read(address, length)?))
        };
        let bytes = ranges.iter().map(read).collect::<Option<_>>()?;
        Some(Self(Rc::new(Facts {
            bytes,
            checked_at: sample.now.into(),
            used_at: sample.now.into(),
            broken_at: None.into(),
        })))
    }

    /// Whether it held when it was last checked. It is checked again after the walk.
    pub fn is_assumed(&self, sample: &Sample<'_>) -> bool {
        self.0.used_at.set(sample.now);
        if self.broken_at().is_none() && self.0.checked_at.replace(sample.now) != sample.now {
            sample.outcome.assumed.borrow_mut().push(self.clone());
        }
        self.broken_at().is_none()
    }

    /// Whether it holds now, with all else that was assumed so far checked on the way.
    pub fn holds(&self, sample: &Sample<'_>) -> bool {
        self.is_assumed(sample);
        check(sample);
        self.broken_at().is_none()
    }

    /// When it was found not to hold. A sample from before that may be of the old code or of the new.
    pub fn broken_at(&self) -> Option<u64> {
        self.0.broken_at.get()
    }
}

/// Checks what was assumed, and keeps there what does not hold. What cannot be read does, since nothing has come in its place.
pub fn check(sample: &Sample<'_>) {
    let mut proofs = sample.outcome.assumed.borrow_mut();
    let mut unbroken: Vec<_> = proofs.iter().filter(|proof| proof.broken_at().is_none()).cloned().collect();
    if unbroken.is_empty() {
        return;
    }
    // The batch's other samples are likely to need these, and a request costs as much as a hundred ranges.
    let mut recent = sample.recent.0.borrow_mut();
    recent.retain(|own| own.broken_at().is_none() && own.0.used_at.get() + RECENT > sample.now);
    let others: Vec<_> =
        recent.iter().filter(|own| own.0.checked_at.replace(sample.now) != sample.now).cloned().collect();
    for proof in &unbroken {
        if recent.len() < MAX_RECENT && !recent.iter().any(|own| Rc::ptr_eq(&own.0, &proof.0)) {
            recent.push(proof.clone());
        }
    }
    unbroken.extend(others);
    let facts = || unbroken.iter().flat_map(|proof| proof.0.bytes.iter().map(move |fact| (proof, fact)));
    let ranges: Vec<_> = facts().map(|(_, (address, bytes))| (*address, bytes.len())).collect();
    for ((proof, (_, then)), now) in facts().zip(sample.target.read_each(&ranges)) {
        if now.is_some_and(|now| now != *then) {
            proof.0.broken_at.set(Some(sample.clock.now()));
        }
    }
    proofs.retain(|proof| proof.broken_at().is_some());
}
