//! Sorts observations into cases.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use super::{
    HINDSIGHT,
    case::{Case, Key},
    causes::{self, Inquest},
    stacks::Stacks,
};
use crate::model::{Finding, Observation};

/// Two losses with the same cause are one case if the pause between them was no longer than this.
const RELAPSE: Duration = Duration::from_secs(30);
/// The most victims at one time, and the most cases that are over.
const MAX_VICTIMS: usize = 256;
const MAX_CLOSED: usize = 256;

/// The cases of the observations so far.
#[derive(Clone, Default)]
pub struct Cases {
    /// Each victim's cases that may still change, the oldest first.
    open: BTreeMap<Key, Vec<Case>>,
    closed: Vec<Case>,
    /// The packets of the cases for which there was no room.
    left_out: u64,
}

impl Cases {
    /// Adds the next observation. Unless it `counts`, only who reads a socket is taken from it.
    pub fn add(&mut self, observation: &Observation, counts: bool) {
        let Observation { start, end, .. } = *observation;
        self.settle(start);
        for loss in observation.losses.iter().filter(|loss| counts && loss.packets > 0) {
            let key = Key::of_loss(&loss.labels);
            if self.open.len() >= MAX_VICTIMS && !self.open.contains_key(&key) {
                self.left_out += loss.packets;
                continue;
            }
            let cases = self.open.entry(key.clone()).or_default();
            if cases.last().is_none_or(|last| start > last.active_until + Finding::PAUSE) {
                cases.push(Case::new(key, start));
            }
            cases.last_mut().into_iter().for_each(|case| case.add_loss(loss, observation));
        }
        for socket in &observation.sockets {
            let Some(cases) = self.open.get_mut(&Key::of_socket(socket)) else { continue };
            if let Some(case) =
                cases.last_mut().filter(|last| counts && start <= last.active_until + Finding::PAUSE)
            {
                case.add_looks(socket, end);
            }
            cases.iter_mut().for_each(|case| case.learn_readers(socket));
        }
    }

    /// Joins and closes the cases that nothing from `now` on can change.
    pub fn settle(&mut self, now: SystemTime) {
        let is_over = |case: &Case, after| case.active_until + after < now;
        self.open.retain(|_, cases| {
            while cases.get(1).is_some_and(|second| is_over(second, HINDSIGHT)) {
                let first = cases.remove(0);
                match joined(&first, &cases[0]) {
                    Some(both) => cases[0] = both,
                    None => self.closed.push(first),
                }
            }
            self.closed.extend(cases.pop_if(|last| is_over(last, RELAPSE)));
            !cases.is_empty()
        });
        if self.closed.len() > MAX_CLOSED {
            self.closed.sort_by_key(|case| Reverse(case.packets));
            self.left_out += self.closed.drain(MAX_CLOSED / 2..).map(|case| case.packets).sum::<u64>();
        }
    }

    /// Forgets the cases that are over.
    pub fn forget_closed(&mut self) {
        self.closed.clear();
    }

    /// All cases, as they would be if no other observation came, and the packets of those that are left out.
    pub fn into_all(mut self) -> (Vec<Case>, u64) {
        let last = self.open.values().flatten().map(|case| case.active_until).max();
        last.into_iter().for_each(|last| self.settle(last + 2 * RELAPSE));
        (self.closed, self.left_out)
    }
}

/// Both as one case, if they are close and have the same cause. One burst alone shows no cause, but several do.
fn joined(first: &Case, second: &Case) -> Option<Case> {
    let cause = |case: &Case| causes::of(&Inquest::new(case, &Stacks::none()));
    let mut both = (second.from <= first.active_until + RELAPSE).then(|| first.clone())?;
    both.absorb(second);
    let [first, second, together] = [first, second, &both].map(cause);
    let is_burst = |own: &causes::Cause| own.name == Finding::UNKNOWN || own.name == together.name;
    (first.name == second.name || (together.is_of_bursts() && is_burst(first) && is_burst(second)))
        .then_some(both)
}
