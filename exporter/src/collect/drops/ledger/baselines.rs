//! What each namespace's counters and qdiscs have gained since they were last read.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::sites::Growth;
use crate::collect::drops::{
    counters::{BACKLOG, COUNTED, Counted, Counters, QDISC},
    location::{DropLocation, Victim},
    reading::{NamespaceCounts, NetworkReading, Site},
};

/// One of the kernel's counts of drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Counter {
    /// By its place in [`COUNTED`].
    OfNamespace(usize),
    /// By the interface's index.
    Qdisc(u32),
    Backlog,
}

/// A namespace's inode, or 0 for the machine; and a counter of it.
pub type Key = (u64, Counter);

impl Counter {
    /// That which counts a site's drops.
    pub fn of(site: &Site) -> Option<Self> {
        let all =
            (0..COUNTED.len()).map(Self::OfNamespace).chain([Self::Qdisc(site.interface), Self::Backlog]);
        all.into_iter().find(|counter| counter.counted().covers(site))
    }

    pub fn counted(self) -> &'static Counted {
        match self {
            Self::OfNamespace(index) => &COUNTED[index],
            Self::Qdisc(_) => &QDISC,
            Self::Backlog => &BACKLOG,
        }
    }

    /// The same for all qdiscs.
    pub fn kind(self) -> Self {
        if let Self::Qdisc(_) = self { Self::Qdisc(0) } else { self }
    }
}

/// What a reading adds.
#[derive(Default)]
pub struct Gains {
    /// The buffers of each counter that has moved, and whose they were.
    pub moved: BTreeMap<Key, (Victim, u64)>,
    /// The namespaces whose inode was another's at the last reading.
    pub renewed: Vec<u64>,
}

/// By inode.
#[derive(Default)]
pub struct Baselines {
    namespaces: HashMap<u64, Baseline>,
    has_begun: bool,
}

/// The values from which a namespace's counts go on. Where there is none, they go on from the next one read.
#[derive(Default)]
struct Baseline {
    location: DropLocation,
    /// That of the sites which last dropped packets in it.
    cookie: Option<u32>,
    counters: Counters,
    /// Whether those were all read at once.
    is_whole: bool,
    /// By the interface's index and the qdisc's handle.
    qdiscs: Option<HashMap<(u32, u32), u32>>,
}

impl Baseline {
    /// For a namespace that was made after the first reading.
    fn zero() -> Self {
        Self { counters: [Some(0); COUNTED.len()], qdiscs: Some(HashMap::new()), ..Self::default() }
    }

    /// Notices if the namespace has ended and a new one has its inode, and says whether the traced counters
    /// then start from zero. Those that may have been counted for the new one already do not.
    fn follow_renewal(&mut self, namespace: &NamespaceCounts, has_new_cookie: bool) -> bool {
        let (last, now, unnamed) =
            (&self.location, &namespace.victim.location, namespace.victim.inode.to_string());
        let differs = |last: &str, now: &str| {
            last != now && [last, now].iter().all(|name| !name.is_empty() && **name != unnamed)
        };
        let has_fallen = |(last, now): (&Option<u64>, Option<u64>)| now.is_some() && now < *last;
        if differs(&last.pod, &now.pod)
            || differs(&last.netns, &now.netns)
            || (self.is_whole && self.counters.iter().zip(namespace.counters).any(has_fallen))
        {
            *self = Self::zero();
            return true;
        }
        for ((counted, last), now) in COUNTED.iter().zip(&mut self.counters).zip(namespace.counters) {
            if has_fallen((last, now)) || (has_new_cookie && counted.is_traced) {
                *last = Some(0);
            }
        }
        self.qdiscs.iter_mut().filter(|_| has_new_cookie).for_each(HashMap::clear);
        has_new_cookie
    }

    fn advance(&mut self, namespace: &NamespaceCounts, gains: &mut Gains) {
        let victim = &namespace.victim;
        for (index, (last, now)) in self.counters.iter_mut().zip(namespace.counters).enumerate() {
            if let Some(buffers @ 1..) = now.zip(*last).map(|(now, last)| now - last) {
                gains.moved.insert((victim.inode, Counter::OfNamespace(index)), (victim.clone(), buffers));
            }
            *last = now.or(*last);
        }
        if namespace.counters.iter().any(Option::is_some) {
            self.is_whole = namespace.counters.iter().all(Option::is_some);
        }
        let Some(qdiscs) = &namespace.qdiscs else { return };
        let counts = qdiscs.iter().map(|qdisc| ((qdisc.index, qdisc.handle), qdisc.drops));
        let Some(last) = self.qdiscs.replace(counts.collect()) else { return };
        for qdisc in qdiscs {
            // The count of `mq` is the sum of its children's, and falls when one of them is replaced.
            if let buffers @ 1.. =
                qdisc.drops.saturating_sub(last.get(&(qdisc.index, qdisc.handle)).copied().unwrap_or(0))
            {
                gains.moved.insert(
                    (victim.inode, Counter::Qdisc(qdisc.index)),
                    (victim.at(&qdisc.interface), buffers.into()),
                );
            }
        }
    }
}

impl Baselines {
    pub fn advance(&mut self, reading: &NetworkReading, growths: &[Growth]) -> Gains {
        let (mut before, mut gains) = (std::mem::take(&mut self.namespaces), Gains::default());
        let grown = growths.iter().filter(|growth| growth.seen.buffers > 0 && !growth.site.has_ended);
        let cookies: HashMap<_, _> =
            grown.map(|growth| (growth.site.inode(), growth.site.netns_cookie)).collect();
        let ended: HashSet<_> =
            growths.iter().filter(|own| own.site.has_ended).map(|own| own.site.netns_cookie).collect();
        for namespace in &reading.namespaces {
            let inode = namespace.victim.inode;
            let cookie = cookies.get(&inode).copied();
            let new = || if self.has_begun { Baseline::zero() } else { Baseline::default() };
            let mut baseline = before.remove(&inode).unwrap_or_else(new);
            let is_past = |last: &mut u32| ended.contains(last) || cookie.is_some_and(|now| now != *last);
            let has_new_cookie = baseline.cookie.take_if(is_past).is_some();
            gains.renewed.extend(baseline.follow_renewal(namespace, has_new_cookie).then_some(inode));
            baseline.location.clone_from(&namespace.victim.location);
            baseline.cookie = cookie.or(baseline.cookie);
            baseline.advance(namespace, &mut gains);
            self.namespaces.insert(inode, baseline);
        }
        self.has_begun = true;
        gains
    }

    /// Whether a site is of the namespace that has its inode now.
    pub fn is_current(&self, site: &Site) -> bool {
        self.namespaces
            .get(&site.inode())
            .is_some_and(|own| !site.has_ended && own.cookie.is_none_or(|cookie| cookie == site.netns_cookie))
    }
}

/// Whether a reading has a counter's value.
pub fn is_in(reading: &NetworkReading, (inode, counter): Key) -> bool {
    let namespace = reading.namespaces.iter().find(|namespace| namespace.victim.inode == inode);
    match counter {
        Counter::OfNamespace(index) => namespace.is_some_and(|namespace| namespace.counters[index].is_some()),
        Counter::Qdisc(_) => namespace.is_some_and(|namespace| namespace.qdiscs.is_some()),
        Counter::Backlog => !reading.softnet.is_empty(),
    }
}
