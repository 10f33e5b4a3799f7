//! Holds what the tracepoint saw against the kernel's counters, and lets those carry the rest.
//!
//! While the tracepoint sees every drop, its counts stand. Otherwise a counter's whole increase is counted:
//! what was seen at its own sites, and the remainder as [`super::unseen`] shares it out.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    Entry,
    baselines::{self, Baselines, Counter, Key},
    sites::Growth,
    sockets::Sockets,
    unseen::{Unseen, spread},
};
use crate::collect::drops::{location::Victim, reading::NetworkReading};

/// One counter against its sites.
#[derive(Clone, Copy, Default, PartialEq)]
struct Account {
    /// The buffers that the counter has shown, less those that have been counted.
    owed: i64,
    /// The counter is read after the tracepoint, so of what it added last time, some may be seen now.
    is_ahead: bool,
}

#[derive(Default)]
pub struct Accounts {
    baselines: Baselines,
    accounts: HashMap<Key, Account>,
    /// For each kind of counter, the buffers that it added last time beyond those seen without a place.
    spare: HashMap<Counter, u64>,
    /// The sites whose last seen drops a counter has carried. Their estimates go on rising while the program is
    /// detached, even after the flood, and must not be added when that counter is gone.
    carried: BTreeSet<u64>,
}

/// What is known at a reading.
pub struct Round<'a> {
    pub reading: &'a NetworkReading,
    pub growths: &'a [Growth],
    /// Whether drops may have gone unseen since the last.
    pub has_gaps: bool,
    /// The node's namespace, and what the machine's backlog has dropped since then.
    pub backlog: (Victim, u64),
}

/// The counter of a site's drops, and its key; `None` for that if the site does not say where it is.
fn place(growth: &Growth) -> Option<(Counter, Option<Key>)> {
    let (counter, inode) = (Counter::of(&growth.site)?, growth.site.inode());
    let key = match counter {
        Counter::Backlog => Some((0, counter)),
        Counter::Qdisc(0) => None,
        _ => (inode != 0).then_some((inode, counter)),
    };
    Some((counter, key))
}

/// Whether drops were seen that only the counters can find a place for.
pub fn is_placeless(growth: &Growth) -> bool {
    growth.seen.buffers > 0 && place(growth).is_some_and(|(_, key)| key.is_none())
}

fn seen(growths: &[&Growth]) -> u64 {
    growths.iter().map(|growth| growth.seen.buffers).sum()
}

impl Accounts {
    /// The namespaces whose counters the coming reading needs, even if every drop was seen and has a place.
    pub fn ahead(&self) -> BTreeSet<u64> {
        let is_ahead =
            |&(&(_, counter), account): &(&Key, &Account)| account.is_ahead && counter.counted().is_traced;
        self.accounts.iter().filter(is_ahead).map(|(&(inode, _), _)| inode).collect()
    }

    /// The drops since the last reading.
    pub fn settle(&mut self, round: Round, sockets: &mut Sockets) -> Vec<Entry> {
        let Round { reading, growths, has_gaps, backlog } = round;
        let mut gains = self.baselines.advance(reading, growths);
        gains.moved.extend((backlog.1 > 0).then_some(((0, Counter::Backlog), backlog)));
        let exists =
            |inode| inode == 0 || reading.namespaces.iter().any(|namespace| namespace.victim.inode == inode);
        self.accounts.retain(|&(inode, _), _| exists(inode) && !gains.renewed.contains(&inode));

        let is_still_carried = |own: &&Growth| own.seen.buffers == 0 && self.carried.contains(&own.id);
        let carried: BTreeSet<_> = growths.iter().filter(is_still_carried).map(|own| own.id).collect();
        let estimated =
            |own: &Growth| if carried.contains(&own.id) { Entry::seen(own) } else { Entry::estimated(own) };
        self.carried.clone_from(&carried);

        let mut entries = Vec::new();
        let mut placed: BTreeMap<Key, Vec<&Growth>> =
            gains.moved.keys().chain(self.accounts.keys()).map(|&key| (key, Vec::new())).collect();
        let mut placeless = BTreeMap::<Counter, Vec<&Growth>>::new();
        for growth in growths {
            match place(growth) {
                Some((counter, None)) => placeless.entry(counter.kind()).or_default().push(growth),
                Some((counter, Some(key)))
                    if counter == Counter::Backlog || self.baselines.is_current(&growth.site) =>
                {
                    placed.entry(key).or_default().push(growth);
                }
                _ => entries.push(estimated(growth)),
            }
        }

        let mut added = HashMap::<Counter, u64>::new();
        for (key @ (_, counter), own) in placed {
            let elsewhere = placeless.get(&counter.kind()).map_or(&[][..], Vec::as_slice);
            let (is_traced, mut account) =
                (counter.counted().is_traced, self.accounts.remove(&key).unwrap_or_default());
            let (victim, gained) =
                gains.moved.remove(&key).map_or((None, 0), |(victim, gained)| (Some(victim), gained));
            let is_read = baselines::is_in(reading, key);
            account.owed += gained as i64;

            // It is not known which of these have been counted, so they are counted from what the counter shows.
            let doubtful = if account.is_ahead && is_traced && is_read { seen(&own) } else { 0 };
            if is_traced && doubtful == 0 {
                let traced = own.iter().map(|own| if is_read { Entry::seen(own) } else { estimated(own) });
                for entry in traced {
                    account.owed -= entry.amount.buffers as i64;
                    sockets.note(&entry);
                    entries.push(entry);
                }
            }
            if is_read {
                self.carried.extend(own.iter().map(|own| own.id));
                let is_partial = has_gaps || !is_traced || seen(elsewhere) + doubtful > 0;
                let owed = account.owed.max(0) as u64;
                let victim = victim.as_ref().or_else(|| own.iter().find_map(|own| own.site.victim.as_ref()));
                let buffers = victim.filter(|_| is_partial && owed > 0).map_or(0, |victim| {
                    let unseen = Unseen { counter, victim, own: &own, placeless: elsewhere };
                    entries.extend(unseen.share(owed, sockets));
                    owed
                });
                *added.entry(counter.kind()).or_default() += buffers.saturating_sub(doubtful);
                account = Account {
                    // Of an excess, only what the tracepoint may yet see is kept. The rest is the counter's own.
                    owed: (owed - buffers).min(gained) as i64,
                    is_ahead: buffers > 0,
                };
            }
            if account != Account::default() {
                self.accounts.insert(key, account);
            }
        }

        // What no counter has claimed was dropped in a namespace that has ended, or that cannot be read.
        let spare = std::mem::take(&mut self.spare);
        for (kind, growths) in placeless {
            let [added, spare] = [&added, &spare].map(|buffers| buffers.get(&kind).copied().unwrap_or(0));
            entries.extend(match added + spare {
                0 => growths.iter().map(|growth| estimated(growth)).collect(),
                claimed => spread(seen(&growths).saturating_sub(claimed), &growths, |site| site.clone()),
            });
            self.carried.extend(growths.iter().filter(|_| added + spare > 0).map(|own| own.id));
            self.spare.insert(kind, added.saturating_sub(seen(&growths).saturating_sub(spare)));
        }
        entries
    }
}
