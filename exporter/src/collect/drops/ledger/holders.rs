//! Divides one port's losses among the programs that share it, by their addresses or with `SO_REUSEPORT`.

use std::collections::{BTreeMap, HashMap};

use super::debt::{self, Debt};
use crate::{collect::drops::reading::Owner, model::apportion};

/// Those with a UDP socket or a listener on the port.
#[derive(Default)]
pub struct Holders(BTreeMap<Owner, Holder>);

#[derive(Default)]
struct Holder {
    debt: Debt,
    /// The inodes of its sockets at the last listing.
    sockets: Vec<u64>,
    /// When one of them was last found to be gone, with the last of its count unread.
    closed: Option<u64>,
}

impl Holders {
    pub fn write_off(&mut self) {
        self.0.values_mut().for_each(|holder| holder.debt.write_off());
    }

    /// Begins a listing, whose sockets are the keys of `listed`.
    pub fn begin(&mut self, listed: &HashMap<u64, u32>, now: u64) {
        for holder in self.0.values_mut() {
            if holder.sockets.drain(..).any(|inode| !listed.contains_key(&inode)) {
                holder.closed = Some(now);
            }
            holder.debt.begin();
        }
    }

    /// Adds a socket of that listing, and what its count has gained.
    pub fn add(&mut self, owner: &Owner, inode: u64, gain: u64) {
        let holder = self.0.entry(owner.clone()).or_default();
        holder.sockets.push(inode);
        holder.debt.gain(gain);
    }

    /// Forgets the sockets that were found to be gone before `time`.
    pub fn forget(&mut self, time: u64) {
        self.0.retain(|_, holder| {
            holder.closed = holder.closed.filter(|&closed| closed >= time);
            holder.closed.is_some() || !holder.sockets.is_empty()
        });
    }

    /// When a socket was last found to be gone.
    pub fn last_closed(&self) -> Option<u64> {
        self.0.values().filter_map(|holder| holder.closed).max()
    }

    /// Shares out buffers by the sockets' counts. If those have just been read, what they do not account for was
    /// lost at the sockets that were closed last. Else it goes as they last grew, or to the `usual` owner.
    pub fn divide(&mut self, buffers: u64, is_fresh: bool, usual: &Owner) -> Vec<(Owner, u64)> {
        let explained = debt::explain(self.0.values().map(|holder| holder.debt), buffers);
        let closed = self.last_closed().filter(|_| is_fresh);
        let has_grown = self.0.values().any(|holder| holder.debt.gained > 0);
        let weight = |(owner, holder): (&Owner, &Holder)| match closed {
            Some(_) if holder.closed == closed => holder.debt.last_gain.max(1),
            Some(_) => 0,
            None if has_grown => holder.debt.gained,
            None => u64::from(owner == usual),
        };
        let guessed = apportion(buffers - explained.iter().sum::<u64>(), self.0.iter().map(weight));
        let shares = explained.into_iter().zip(guessed).map(|(explained, guessed)| explained + guessed);
        let pay = |((owner, holder), share): ((&Owner, &mut Holder), u64)| {
            holder.debt.pay(share);
            (owner.clone(), share)
        };
        self.0.iter_mut().zip(shares).filter(|&(_, share)| share > 0).map(pay).collect()
    }
}
